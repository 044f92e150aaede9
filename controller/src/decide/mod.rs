//! Pure functions from the index to the next write for one object, and to what agents are told.
//! A decision that needs several writes returns the first, and is made again after it.

mod allocate;
mod announce;
mod attach;
mod audit;
pub mod backend;
mod bind;
mod blocks;
pub mod claim;
pub mod class;
mod delegated;
mod elect;
mod endpoints;
pub mod fleet;
pub mod identity;
mod limits;
pub mod node;
pub mod node_status;
pub mod peer;
mod pin;
pub mod plan;
pub mod pod;
pub mod public_ip;
mod routes;
pub mod selectors;
pub mod service;
pub mod shares;
mod sizes;
mod speakers;
pub mod taint;
mod workload;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use lodestone_api::Reason;

use crate::write::Write;

#[derive(Default)]
pub struct Decision {
    pub write: Option<Write>,
    /// Standing problems. Each becomes a Warning Event when it first appears.
    pub warnings: Vec<Cause>,
    /// Likewise, as a Normal Event.
    pub hint: Option<Cause>,
}

impl From<Option<Write>> for Decision {
    fn from(write: Option<Write>) -> Self {
        Self { write, ..Self::default() }
    }
}

/// Why something is as it is and, for a problem, how to fix it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cause {
    pub reason: Reason,
    pub message: String,
}

impl Cause {
    /// Messages quote users' text, and the API server refuses those that are too long.
    const MAX_BYTES: usize = 1024;

    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(Self::MAX_BYTES));
        Self { reason, message }
    }
}

/// Makes one object's conditions.
struct Conditions<'a> {
    old: &'a [Condition],
    generation: Option<i64>,
    now: Timestamp,
}

impl Conditions<'_> {
    /// `Ok` makes the condition true.
    fn make(&self, type_: &str, state: &Result<Cause, Cause>) -> Condition {
        let (status, cause) = match state {
            Ok(cause) => ("True", cause),
            Err(cause) => ("False", cause),
        };
        let unchanged = self.old.iter().find(|old| old.type_ == type_ && old.status == status);
        Condition {
            type_: type_.into(),
            status: status.into(),
            reason: cause.reason.to_string(),
            message: cause.message.clone(),
            observed_generation: self.generation,
            last_transition_time: unchanged
                .map_or(Time(self.now), |old| old.last_transition_time.clone()),
        }
    }

    /// Changes one among conditions that others write too. With no `state`, it is removed.
    fn set(&self, all: &mut Vec<Condition>, type_: &str, state: Option<&Result<Cause, Cause>>) {
        let position = all.iter().position(|condition| condition.type_ == type_);
        all.retain(|condition| condition.type_ != type_);
        if let Some(state) = state {
            all.insert(position.unwrap_or(all.len()), self.make(type_, state));
        }
    }
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
