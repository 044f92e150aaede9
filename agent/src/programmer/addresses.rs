//! Writes public addresses to the maps, and records the outcome for each.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use lodestone_ebpf::{Ip, NodeSlot, Tick};

use super::{Programmed, Programmer, Written, plan_inputs};
use crate::desired::DesiredAddress;
use crate::plan::address;
use crate::plan::ports::PortPlanner;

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

    pub(super) fn write_pending(&mut self, limit: usize, now: Tick) -> Written {
        let mut batch: Vec<_> =
            std::iter::from_fn(|| self.pending.addresses.pop_first()).take(limit).collect();
        // Removals go first, to make room.
        batch.sort_by_key(|ip| self.desired.addresses.contains_key(ip));
        let write = |ip| {
            let (programmed, problem) =
                self.write(ip, now).unwrap_or_else(|error| (None, Some(format!("{error:#}"))));
            self.addresses.set_problem(ip, problem);
            self.addresses.set(ip, programmed)
        };
        batch.into_iter().map(write).collect()
    }

    fn write(&mut self, ip: Ip, now: Tick) -> Result<(Option<Programmed>, Option<String>)> {
        self.addresses.tied_to_pods.remove(&ip);
        self.addresses.with_egress_route.remove(&ip);
        self.addresses.with_fast_path.remove(&ip);
        let address = self.desired.addresses.get(&ip);
        self.internal_is_stale |= match address.is_some_and(DesiredAddress::is_delegated) {
            true => self.addresses.delegated.insert(ip),
            false => self.addresses.delegated.remove(&ip),
        };
        let Some(address) = address else {
            return self.tables.remove_address(ip).map(|()| (None, None));
        };
        let inputs = plan_inputs!(self);
        let mut plan = address::plan(&inputs, ip, address);
        if plan.entry.node == NodeSlot::THIS_NODE {
            self.addresses.tied_to_pods.insert(ip);
        }
        if plan.entry.relay != NodeSlot::NONE || plan.entry.out_link != 0 {
            self.addresses.with_egress_route.insert(ip);
        }
        if address.has_fast_path && address.serving_nodes().any(|node| *node == self.node) {
            self.addresses.with_fast_path.insert(ip);
        }
        plan.entry.counters = self.tables.assign_counters(ip, &address.claim)?;

        let (written, owners) = (self.tables.ports.written(), &self.pods.owners);
        let ports = PortPlanner { inputs: &inputs, written, owners, now }.entries(
            ip,
            address,
            plan.entry.counters,
        );
        self.addresses.tied_to_pods.extend(ports.lacks_a_pod.then_some(ip));
        let failure = self.tables.put_address(ip, plan.entry, &ports, plan.blocks).err();
        let programmed = Programmed {
            claim: address.claim.clone(),
            counters: plan.entry.counters,
            attraction: plan.attraction,
            segment: plan.segment,
            blocks: plan.blocks.map_or(0, |blocks| blocks.count),
        };
        let problem = plan.problem.map(|problem| problem.to_string());
        Ok((Some(programmed), failure.map(|error| format!("{error:#}")).or(problem)))
    }
}
