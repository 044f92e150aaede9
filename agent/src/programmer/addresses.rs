//! Writes public addresses to the maps, and records the outcome for each.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ipnet::IpNet;
use lodestone_ebpf::{Ip, Tick};

use super::address_write::Outcome;
use super::records::AddressWrite;
use super::{Programmed, Programmer, Written, plan_inputs};
use crate::desired::DesiredAddress;
use crate::plan::address;

/// A turn of this size takes a millisecond or two, which is the longest that a takeover may wait.
const ADDRESSES_AT_A_TIME: usize = 64;
const ENTRIES_AT_A_TIME: usize = 1024;
/// An address of a usual size is written whole in its first slice.
const ENTRIES_OF_A_FIRST_SLICE: usize = 256;

impl Programmer {
    /// The message for each address that is not fully served.
    pub fn problems(&self) -> &BTreeMap<Ip, String> {
        &self.addresses.problems
    }

    /// The addresses that this node attracts as a standby.
    pub fn taken_over(&self) -> &BTreeSet<Ip> {
        &self.addresses.taken_over
    }

    /// The addresses whose packets this node takes from the wire.
    pub(crate) fn served_here(&self) -> impl Iterator<Item = &Ip> {
        let is_here = |(ip, address): &(&Ip, &DesiredAddress)| {
            address.routed.is_some()
                || address.serving_nodes().any(|node| *node == self.node)
                || self.programmed(ip).is_some_and(|address| address.attraction.link().is_some())
        };
        self.desired.addresses.iter().filter(is_here).map(|(ip, _)| ip)
    }

    pub(crate) fn programmed(&self, ip: &Ip) -> Option<&Programmed> {
        self.addresses.programmed.get(ip)
    }

    pub(super) fn write_aggregates(&mut self) -> Result<()> {
        let aggregates = self.desired.route_policies.values().flat_map(|one| &one.aggregates);
        let prefixes = aggregates.flat_map(|aggregate| aggregate.prefix.parse::<IpNet>());
        self.tables.put_aggregates(&prefixes.map(|prefix| prefix.trunc()).collect())
    }

    pub(super) fn move_attraction(&mut self) -> Written {
        let (inputs, mut written) = (plan_inputs!(self), Vec::new());
        for (ip, address) in &self.desired.addresses {
            let attraction = address::attraction(&inputs, *ip, address);
            let before = self.addresses.programmed.get(ip);
            if let Some(before) = before.filter(|before| before.attraction != attraction) {
                if self.tables.set_attracted(*ip, attraction.link()).is_ok() {
                    let moved = Programmed { attraction, ..before.clone() };
                    written.push(self.addresses.set(*ip, Some(moved)));
                }
                // Queue a full write, which retries a failure and updates the holder's problems.
                self.pending.addresses.insert(*ip);
            }
        }
        written
    }

    /// Begins the writes of some changed addresses, and goes on with one that is under way.
    pub(super) fn write_pending(&mut self, now: Tick) -> Written {
        self.under_way.retain(|write| !self.pending.addresses.contains(&write.ip));
        let changed = std::iter::from_fn(|| self.pending.addresses.pop_first());
        let mut batch: Vec<_> = changed.take(ADDRESSES_AT_A_TIME).collect();
        // Removals go first, to make room.
        batch.sort_by_key(|ip| self.desired.addresses.contains_key(ip));

        let (mut written, mut left) = (Vec::new(), ENTRIES_AT_A_TIME);
        for ip in batch {
            let mut budget = left.min(ENTRIES_OF_A_FIRST_SLICE);
            if budget == 0 {
                self.pending.addresses.insert(ip);
                continue;
            }
            left -= budget;
            match self.begin_write(ip) {
                Ok(write) => written.extend(self.write_slice(write, &mut budget, now)),
                Err(error) => written.push(self.record(ip, (None, Some(format!("{error:#}"))))),
            }
            left += budget;
        }
        if let Some(write) = self.under_way.pop_front() {
            written.extend(self.write_slice(write, &mut left, now));
        }
        written
    }

    fn write_slice(
        &mut self,
        mut write: AddressWrite,
        budget: &mut usize,
        now: Tick,
    ) -> Option<(Ip, Option<Programmed>)> {
        let outcome = self.advance(&mut write, budget, now);
        let outcome = outcome.unwrap_or_else(|error| Some((None, Some(format!("{error:#}")))));
        let Some(outcome) = outcome else {
            self.under_way.push_back(write);
            return None;
        };
        Some(self.record(write.ip, outcome))
    }

    fn record(&mut self, ip: Ip, (programmed, problem): Outcome) -> (Ip, Option<Programmed>) {
        self.addresses.set_problem(ip, problem);
        self.addresses.set(ip, programmed)
    }
}
