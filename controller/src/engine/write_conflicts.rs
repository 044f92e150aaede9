//! Detects a Service status that another controller keeps overwriting, and pauses our writes so
//! that the two do not fight.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use lodestone_api::Reason;

use crate::cause::Cause;
use crate::object::Key;

const MAX_WRITES: u32 = 3;
const PAUSE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct WriteConflicts(BTreeMap<Key, Writes>);

struct Writes {
    content: u64,
    count: u32,
    until: Instant,
}

impl WriteConflicts {
    pub fn record(&mut self, key: &Key, content: u64, now: Instant) {
        match self.0.get_mut(key).filter(|last| last.content == content && now < last.until) {
            Some(last) => last.count += 1,
            None => {
                let first = Writes { content, count: 1, until: now + PAUSE };
                self.0.insert(key.clone(), first);
            }
        }
    }

    /// If writes of `content` are paused, returns when the pause ends and the warning to show.
    pub fn paused_until(&self, key: &Key, content: u64, now: Instant) -> Option<(Instant, Cause)> {
        let last = self.0.get(key)?;
        (last.content == content && last.count >= MAX_WRITES && now < last.until).then(|| {
            let message = format!(
                "Another load balancer keeps rewriting this Service's status, so Lodestone leaves \
                 it alone. Create the Service with loadBalancerClass: {}.",
                lodestone_api::LOAD_BALANCER_CLASS
            );
            (last.until, Cause::new(Reason::StatusContested, message))
        })
    }

    pub fn forget(&mut self, key: &Key) {
        self.0.remove(key);
    }
}
