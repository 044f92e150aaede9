//! Keeps netfilter in step with the maps, so that no CNI masquerades a pod that has an identity.

use std::collections::BTreeSet;
use std::mem;
use std::time::{Duration, Instant};

use lodestone_netfilter::table::{self, Dropped, Table};
use lodestone_netfilter::{Policy, conntrack};
use tokio::sync::mpsc;

use super::events::{Event, Flush};
use crate::programmer::Programmer;

/// How long after a change masqueraded packets are expected, as the maps and the rules cannot change
/// at the same moment.
const SETTLING: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct MasqueradeExemption {
    table: Table,
    policy: Policy,
    /// What the policy was made from: the revision of the pods, and the uplinks.
    made_from: Option<(u64, BTreeSet<u32>)>,
    /// When the pods last changed, or the rules were put back.
    changed: Option<Instant>,
    write_failure: Option<String>,
    /// The earlier policies, under which conntrack's entries may have been made.
    unflushed: Vec<Policy>,
    /// Each flush reads all of conntrack, so only one runs at a time.
    is_flushing: bool,
    /// The revision of the narrowings when the last flush began.
    flushed_for: u64,
    flush_failure: Option<String>,
}

impl MasqueradeExemption {
    pub fn failure(&self) -> Option<&String> {
        self.write_failure.as_ref().or(self.flush_failure.as_ref())
    }

    pub fn update(&mut self, programmer: &Programmer, events: &mpsc::Sender<Event>) {
        self.write_rules(programmer);
        self.start_flush(programmer.narrowings_revision(), events);
    }

    fn write_rules(&mut self, programmer: &Programmer) {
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
        self.write_failure = written.err().map(|error| format!("{error:#}"));
        let old = mem::replace(&mut self.policy, new);
        if old.pods != self.policy.pods || !was_written {
            self.changed = Some(Instant::now());
            if !self.unflushed.contains(&old) {
                self.unflushed.push(old);
            }
        }
    }

    fn start_flush(&mut self, narrowings: u64, events: &mpsc::Sender<Event>) {
        let is_due = !self.unflushed.is_empty() || narrowings != self.flushed_for;
        if !is_due || self.is_flushing || self.flush_failure.is_some() {
            return;
        }
        // Rules that could not be replaced still exempt what they did.
        if self.write_failure.is_some() && table::exists() {
            return;
        }
        (self.is_flushing, self.flushed_for) = (true, narrowings);
        let (unflushed, new) = (mem::take(&mut self.unflushed), self.policy.clone());
        let events = events.clone();
        tokio::task::spawn_blocking(move || {
            let outcome = match conntrack::forget(&unflushed, &new) {
                Ok(()) => Flush::Done { narrowings },
                Err(error) => Flush::Failed { why: format!("{error:#}"), unflushed },
            };
            // Sending fails only if the agent is stopping.
            let _ = events.blocking_send(Event::Flushed(outcome));
        });
    }

    pub fn on_flushed(&mut self, outcome: Flush, programmer: &mut Programmer) {
        self.is_flushing = false;
        match outcome {
            Flush::Done { narrowings } => programmer.set_narrowings_followed(narrowings),
            Flush::Failed { why, unflushed } => {
                tracing::error!("{why}");
                self.unflushed.extend(unflushed);
                (self.flush_failure, self.flushed_for) = (Some(why), 0);
            }
        }
    }

    /// Returns whether another program has changed the rules. The next update puts them back, and
    /// tries a failed flush again.
    pub fn check(&mut self) -> bool {
        self.flush_failure = None;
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
