//! Keeps a namespace with large addresses from taking up the controller and the agents.
//!
//! Planning such an address earns its namespace a pause. Changes to its objects wait meanwhile, the
//! latest of each, as they would behind a slow watch.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use lodestone_proto::limits::Load;
use serde_json::Value;

use crate::object::{Key, Kind};

/// For each entry that is planned. It is some twenty times the work that the entry causes.
const PAUSE_PER_ENTRY: Duration = Duration::from_micros(20);
/// A port has pages of buckets to fill on every node.
const ENTRIES_PER_PORT: usize = 8;
/// A pause shorter than this is carried over, so that most changes never wait.
const CREDIT: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// `None` for an object that is gone.
pub type Change = (Kind, Key, Option<Value>);

#[derive(Default)]
pub struct Pacing(BTreeMap<String, Pause>);

struct Pause {
    /// The end of the pause, plus the credit.
    paid_at: Instant,
    order: VecDeque<(Kind, Key)>,
    held: BTreeMap<(Kind, Key), Option<Value>>,
}

impl Pause {
    fn is_over(&self, now: Instant) -> bool {
        self.paid_at <= now + CREDIT
    }
}

impl Pacing {
    /// `load` is what the address has beyond its reserve.
    pub fn charge(&mut self, namespace: &str, load: Load, now: Instant) {
        let entries = ENTRIES_PER_PORT * load.ports + load.endpoints + load.source_ranges;
        if entries > 0 {
            let new = || Pause { paid_at: now, order: VecDeque::new(), held: BTreeMap::new() };
            let pause = self.0.entry(namespace.into()).or_insert_with(new);
            let paid_at = pause.paid_at.max(now) + PAUSE_PER_ENTRY * entries as u32;
            pause.paid_at = paid_at.min(now + LONGEST_PAUSE);
        }
    }

    /// Returns the change if it need not wait.
    pub fn admit(&mut self, change: Change, now: Instant) -> Option<Change> {
        let kind = change.0;
        let is_paced =
            matches!(kind, Kind::Claim | Kind::Service | Kind::Slice | Kind::Pod | Kind::Identity);
        let pause = self.0.get_mut(&change.1.namespace);
        let waits = |pause: &&mut Pause| is_paced && !(pause.is_over(now) && pause.held.is_empty());
        let Some(pause) = pause.filter(waits) else { return Some(change) };
        let (_, key, object) = change;
        if pause.held.insert((kind, key.clone()), object).is_none() {
            pause.order.push_back((kind, key));
        }
        None
    }

    /// A later version of the object has come another way.
    pub fn supersede(&mut self, kind: Kind, key: &Key) {
        if let Some(pause) = self.0.get_mut(&key.namespace) {
            pause.held.remove(&(kind, key.clone()));
        }
    }

    /// The namespaces whose changes need wait no longer.
    pub fn due(&mut self, now: Instant) -> Vec<String> {
        self.0.retain(|_, pause| pause.paid_at > now || !pause.held.is_empty());
        let due = self.0.iter().filter(|(_, pause)| pause.is_over(now) && !pause.held.is_empty());
        due.map(|(namespace, _)| namespace.clone()).collect()
    }

    pub fn release(&mut self, namespace: &str) -> Option<Change> {
        let Pause { order, held, .. } = self.0.get_mut(namespace)?;
        let ((kind, key), object) =
            std::iter::from_fn(|| order.pop_front()).find_map(|id| held.remove_entry(&id))?;
        Some((kind, key, object))
    }

    pub fn next_due(&self) -> Option<Instant> {
        let waiting = self.0.values().filter(|pause| !pause.held.is_empty());
        waiting.map(|pause| pause.paid_at - CREDIT).min()
    }
}
