//! The routes meant for one peer, and which of them it has yet to be told.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use ipnet::IpNet;

use crate::{Attributes, IpFamily};

/// What the prefixes of one UPDATE have in common. Withdrawals have no attributes, and sort first.
pub(crate) type Group = (Option<Arc<Attributes>>, IpFamily);

/// Holds only the latest state of each prefix, and no queue of changes, so a peer that stops
/// reading cannot make memory grow.
#[derive(Default)]
pub struct Rib {
    desired: HashMap<IpNet, Arc<Attributes>>,
    /// The families that the present session carries.
    families: BTreeSet<IpFamily>,
    sent: HashSet<IpNet>,
    unsent: BTreeMap<Group, BTreeSet<IpNet>>,
    version: u64,
}

impl Rib {
    /// Announces a prefix, or with `None` withdraws it.
    pub fn set(&mut self, prefix: IpNet, attributes: Option<Arc<Attributes>>) {
        let before = match &attributes {
            Some(attributes) => self.desired.insert(prefix, attributes.clone()),
            None => self.desired.remove(&prefix),
        };
        if before == attributes {
            return;
        }
        self.version += 1;
        let family = IpFamily::of(&prefix);
        let outdated = (before, family);
        if self.unsent.get_mut(&outdated).is_some_and(|set| set.remove(&prefix) && set.is_empty()) {
            self.unsent.remove(&outdated);
        }
        let must_send = attributes.is_some() || self.sent.contains(&prefix);
        if must_send && self.families.contains(&family) {
            self.unsent.entry((attributes, family)).or_default().insert(prefix);
        }
    }

    /// Rises with each change.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// How many routes the present session has announced.
    pub fn announced(&self) -> usize {
        self.sent.len()
    }

    pub(crate) fn is_sent(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Starts over, for a new session.
    pub(crate) fn open(&mut self, families: BTreeSet<IpFamily>) {
        self.sent.clear();
        self.unsent.clear();
        self.families = families;
        IpFamily::BOTH.into_iter().for_each(|family| self.repeat(family));
    }

    pub(crate) fn repeat(&mut self, family: IpFamily) {
        if !self.families.contains(&family) {
            return;
        }
        for (prefix, attributes) in self.desired.iter().filter(|(p, _)| IpFamily::of(p) == family) {
            self.unsent.entry((Some(attributes.clone()), family)).or_default().insert(*prefix);
        }
    }

    /// The next prefixes to send, as many as `room` says that their group's UPDATE holds.
    pub(crate) fn take(&mut self, room: impl Fn(&Group) -> usize) -> Option<(Group, Vec<IpNet>)> {
        let (group, mut waiting) = self.unsent.pop_first()?;
        let batch: Vec<_> = std::iter::from_fn(|| waiting.pop_first()).take(room(&group)).collect();
        if !waiting.is_empty() {
            self.unsent.insert(group.clone(), waiting);
        }
        for prefix in &batch {
            if group.0.is_some() {
                self.sent.insert(*prefix)
            } else {
                self.sent.remove(prefix)
            };
        }
        Some((group, batch))
    }
}
