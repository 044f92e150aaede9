//! Builds conditions, and keeps the transition time of each whose status has not changed.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;

use crate::cause::Cause;

/// Makes one object's conditions.
pub struct Conditions<'a> {
    pub old: &'a [Condition],
    pub generation: Option<i64>,
    pub now: Timestamp,
}

impl Conditions<'_> {
    /// Builds a condition that is true if `state` is `Ok`, and false otherwise.
    pub fn make(&self, type_: &str, state: &Result<Cause, Cause>) -> Condition {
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

    /// Replaces one condition in a list that other controllers write too, or removes it if `state`
    /// is `None`.
    pub fn set(&self, all: &mut Vec<Condition>, type_: &str, state: Option<&Result<Cause, Cause>>) {
        let position = all.iter().position(|condition| condition.type_ == type_);
        all.retain(|condition| condition.type_ != type_);
        if let Some(state) = state {
            all.insert(position.unwrap_or(all.len()), self.make(type_, state));
        }
    }
}
