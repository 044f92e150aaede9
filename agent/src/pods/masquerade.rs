//! Keeps netfilter in step with the maps, so that no CNI masquerades a pod that has an identity.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use lodestone_netfilter::table::{Dropped, Table};
use lodestone_netfilter::{Policy, conntrack};

use crate::programmer::Programmer;

/// How long after a change masqueraded packets are expected, as the maps change before the rules.
const SETTLING: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct MasqueradeExemption {
    table: Table,
    policy: Policy,
    /// What the policy was made from: the revision of the maps, and the uplinks.
    made_from: Option<(u64, BTreeSet<u32>)>,
    /// When the pods last changed, or the rules were put back.
    changed: Option<Instant>,
    pub failure: Option<String>,
}

impl MasqueradeExemption {
    pub fn update(&mut self, programmer: &Programmer) {
        let made_from = Some((programmer.pods_revision(), programmer.uplinks()));
        // A node that has never had an identity needs no nftables.
        let is_needed = programmer.has_identities() || self.changed.is_some();
        if !is_needed || self.made_from == made_from {
            return;
        }
        self.made_from = made_from;
        let (new, was_written) = (programmer.netfilter_policy(), self.table.is_written());
        if was_written && new == self.policy {
            return;
        }
        let written = self.table.write(&new).inspect_err(|error| tracing::error!("{error:#}"));
        self.failure = written.err().map(|error| format!("{error:#}"));
        let old = std::mem::replace(&mut self.policy, new.clone());
        if old.pods != new.pods || !was_written {
            self.changed = Some(Instant::now());
            tokio::task::spawn_blocking(move || {
                if let Err(error) = conntrack::forget(&old, &new) {
                    tracing::warn!(
                        "open connections may stall: cannot update conntrack: {error:#}"
                    );
                }
            });
        }
    }

    /// Returns whether another program has changed the rules. The next update puts them back.
    pub fn check(&mut self) -> bool {
        let was_written = self.table.is_written();
        if was_written {
            self.table.check();
        }
        if !self.table.is_written() {
            self.made_from = None;
        }
        was_written && !self.table.is_written()
    }

    /// Whether our rules have been in force long enough that a masqueraded packet shows a real
    /// fault.
    pub fn is_settled(&self) -> bool {
        self.table.is_written() && self.changed.is_some_and(|then| then.elapsed() > SETTLING)
    }

    pub fn take_dropped(&mut self) -> Vec<Dropped> {
        self.table.take_dropped()
    }
}
