//! Keeps a namespace whose addresses have many ports or endpoints from monopolising the controller
//! and the agents.
//!
//! Planning such an address pauses its namespace. Meanwhile changes to the namespace's objects are
//! held back, and only the latest version of each is kept, as if the watch were slow.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use lodestone_proto::limits::Load;
use serde_json::Value;

use crate::object::{Key, Kind};

/// The pause for each planned table entry. It is about twenty times the work that the entry causes.
const PAUSE_PER_ENTRY: Duration = Duration::from_micros(40);
/// A port counts as this many entries, because every node must fill its hash buckets.
const ENTRIES_PER_PORT: usize = 8;
/// Pauses add up, and take effect only beyond this much, so most changes never wait.
const CREDIT: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// A new version of an object, or `None` if the object is gone.
pub type Change = (Kind, Key, Option<Value>);

#[derive(Default)]
pub struct Pacing(BTreeMap<String, Pause>);

struct Pause {
    /// When the namespace's pauses will have run out. Changes flow again `CREDIT` before that.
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
    /// Lengthens the namespace's pause. `load` is what the planned address has beyond its reserve.
    pub fn charge(&mut self, namespace: &str, load: Load, now: Instant) {
        let entries = ENTRIES_PER_PORT * load.ports + load.endpoints + load.source_ranges;
        if entries > 0 {
            let new = || Pause { paid_at: now, order: VecDeque::new(), held: BTreeMap::new() };
            let pause = self.0.entry(namespace.into()).or_insert_with(new);
            let paid_at = pause.paid_at.max(now) + PAUSE_PER_ENTRY * entries as u32;
            pause.paid_at = paid_at.min(now + LONGEST_PAUSE);
        }
    }

    /// Returns the change if it can be stored now, and otherwise holds it back.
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

    /// Drops a held version, because the controller's own write has returned a later one.
    pub fn supersede(&mut self, kind: Kind, key: &Key) {
        if let Some(pause) = self.0.get_mut(&key.namespace) {
            pause.held.remove(&(kind, key.clone()));
        }
    }

    /// The namespaces whose pause is over and that have changes held back.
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
