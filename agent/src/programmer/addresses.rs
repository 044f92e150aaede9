//! Writing public addresses, and keeping track of what became of each.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use lodestone_ebpf::{Ip, NodeSlot, Tick};

use super::{Programmer, Written, world};
use crate::desired::Address;
use crate::plan::address::{self, Attraction};
use crate::plan::ports::Planner;
use crate::plan::way_out::Segment;

/// A public address as the maps hold it.
#[derive(Clone, Debug, PartialEq)]
pub struct Programmed {
    pub claim: String,
    pub counters: u32,
    pub(crate) attraction: Attraction,
    segment: Option<Segment>,
    /// How many port blocks this node has of it.
    pub blocks: u32,
}

#[derive(Default)]
pub(super) struct Records {
    programmed: BTreeMap<Ip, Programmed>,
    pub problems: BTreeMap<Ip, String>,
    taken_over: BTreeSet<Ip>,
    /// Those whose entries depend on which pod has which link or address.
    pub tied_to_pods: BTreeSet<Ip>,
    /// Those that do not leave by the node's own routes.
    pub detoured: BTreeSet<Ip>,
    /// Those with `fastPath` that have a pod here.
    pub fast: BTreeSet<Ip>,
    /// Those that the CNI serves.
    pub delegated: BTreeSet<Ip>,
    /// How many addresses are attracted on each segment.
    pub segments: BTreeMap<Segment, usize>,
}

impl Records {
    fn set(&mut self, ip: Ip, programmed: Option<Programmed>) -> (Ip, Option<Programmed>) {
        if let Some(segment) = self.programmed.remove(&ip).and_then(|old| old.segment) {
            let left = self.segments.remove(&segment).unwrap_or(1) - 1;
            self.segments.extend((left > 0).then_some((segment, left)));
        }
        self.taken_over.remove(&ip);
        if let Some(new) = &programmed {
            new.segment.into_iter().for_each(|one| *self.segments.entry(one).or_default() += 1);
            if matches!(new.attraction, Attraction::Here { as_standby: true, .. }) {
                self.taken_over.insert(ip);
            }
            self.programmed.insert(ip, new.clone());
        }
        (ip, programmed)
    }

    fn set_problem(&mut self, ip: Ip, problem: Option<String>) {
        let earlier = self.problems.remove(&ip);
        if let Some(problem) = problem {
            if earlier.as_ref() != Some(&problem) {
                tracing::info!(address = ?ip, "not fully served: {problem}");
            }
            self.problems.insert(ip, problem);
        }
    }
}

impl Programmer {
    /// Why each address that is not fully served is not.
    pub fn problems(&self) -> &BTreeMap<Ip, String> {
        &self.addresses.problems
    }

    /// The addresses that this node attracts as a standby.
    pub fn taken_over(&self) -> &BTreeSet<Ip> {
        &self.addresses.taken_over
    }

    /// The addresses whose packets this node takes from the wire.
    pub(crate) fn served_here(&self) -> impl Iterator<Item = &Ip> {
        let is_here = |(ip, address): &(&Ip, &Address)| {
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
        let (world, mut written) = (world!(self), Vec::new());
        for (ip, address) in &self.desired.addresses {
            let attraction = address::attraction(&world, *ip, address);
            let before = self.addresses.programmed.get(ip);
            if let Some(before) = before.filter(|before| before.attraction != attraction) {
                if self.tables.set_attracted(*ip, attraction.link()).is_ok() {
                    let moved = Programmed { attraction, ..before.clone() };
                    written.push(self.addresses.set(*ip, Some(moved)));
                }
                // For its problems, which only the holder reports, and to try again.
                self.pending.addresses.insert(*ip);
            }
        }
        written
    }

    pub(super) fn write_pending(&mut self, limit: usize, now: Tick) -> Written {
        let mut batch: Vec<_> =
            std::iter::from_fn(|| self.pending.addresses.pop_first()).take(limit).collect();
        // Removals first, to make room.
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
        self.addresses.detoured.remove(&ip);
        self.addresses.fast.remove(&ip);
        let address = self.desired.addresses.get(&ip);
        self.internal_is_stale |= match address.is_some_and(Address::is_delegated) {
            true => self.addresses.delegated.insert(ip),
            false => self.addresses.delegated.remove(&ip),
        };
        let Some(address) = address else {
            return self.tables.remove_address(ip).map(|()| (None, None));
        };
        let world = world!(self);
        let mut plan = address::plan(&world, ip, address);
        if plan.entry.node == NodeSlot::THIS_NODE {
            self.addresses.tied_to_pods.insert(ip);
        }
        if plan.entry.relay != NodeSlot::NONE || plan.entry.out_link != 0 {
            self.addresses.detoured.insert(ip);
        }
        if address.has_fast_path && address.serving_nodes().any(|node| *node == self.node) {
            self.addresses.fast.insert(ip);
        }
        plan.entry.counters = self.tables.assign_counters(ip, &address.claim)?;

        let (written, owners) = (self.tables.ports.written(), &self.pods.owners);
        let ports = Planner { world: &world, written, owners, now }.entries(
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
        Ok((Some(programmed), failure.map(|error| format!("{error:#}")).or(plan.problem)))
    }
}
