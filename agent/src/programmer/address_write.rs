//! Bringing one address's entries up to date, in slices, so that an address with thousands of ports
//! holds up neither the other addresses nor a takeover.

use std::mem;

use anyhow::Result;
use lodestone_ebpf::{Ip, NodeSlot, PublicAddress, Tick};

use super::records::{AddressWrite, Phase};
use super::{Programmed, Programmer, plan_inputs};
use crate::desired::DesiredAddress;
use crate::plan::address;
use crate::plan::ports::{PortEntries, PortPlan, PortPlanner};

/// What the maps hold once a write has ended, and why the address is not fully served.
pub(super) type Outcome = (Option<Programmed>, Option<String>);

impl Programmer {
    pub(super) fn begin_write(&mut self, ip: Ip) -> Result<AddressWrite> {
        self.addresses.tied_to_pods.remove(&ip);
        self.addresses.with_egress_route.remove(&ip);
        self.addresses.with_fast_path.remove(&ip);
        let address = self.desired.addresses.get(&ip);
        self.internal_is_stale |= match address.is_some_and(DesiredAddress::is_delegated) {
            true => self.addresses.delegated.insert(ip),
            false => self.addresses.delegated.remove(&ip),
        };
        let Some(address) = address else {
            let entry = self.tables.begin_removal(ip)?;
            let steps = self.tables.ports.steps(ip, entry.counters, PortEntries::default());
            let phase = Phase::Writing(steps.peekable());
            return Ok(AddressWrite { ip, plan: None, entry, phase });
        };
        let plan = address::plan(&plan_inputs!(self), ip, address);
        if plan.entry.node == NodeSlot::THIS_NODE {
            self.addresses.tied_to_pods.insert(ip);
        }
        if plan.entry.relay != NodeSlot::NONE || plan.entry.out_link != 0 {
            self.addresses.with_egress_route.insert(ip);
        }
        if address.has_fast_path && address.serving_nodes().any(|node| *node == self.node) {
            self.addresses.with_fast_path.insert(ip);
        }
        let counters = self.tables.assign_counters(ip, &address.claim)?;
        let entry = PublicAddress { counters, ..plan.entry };
        Ok(AddressWrite {
            ip,
            plan: Some(plan),
            entry,
            phase: Phase::Planning(PortPlan::default()),
        })
    }

    /// Plans or writes about as many entries as `budget` allows, and takes them off it. Returns the
    /// outcome if the write has ended.
    pub(super) fn advance(
        &mut self,
        write: &mut AddressWrite,
        budget: &mut usize,
        now: Tick,
    ) -> Result<Option<Outcome>> {
        let AddressWrite { ip, entry, .. } = *write;
        if let Phase::Planning(plan) = &mut write.phase {
            let (written, owners) = (self.tables.ports.written(), &self.pods.owners);
            let planner = PortPlanner { inputs: &plan_inputs!(self), written, owners, now };
            let address = &self.desired.addresses[&ip];
            let is_planned = planner.advance(plan, ip, address, entry.counters, budget);
            self.addresses.tied_to_pods.extend(plan.entries.lacks_a_pod.then_some(ip));
            if is_planned {
                let steps =
                    self.tables.ports.steps(ip, entry.counters, mem::take(&mut plan.entries));
                write.phase = Phase::Writing(steps.peekable());
            }
        }
        let Phase::Writing(steps) = &mut write.phase else { return Ok(None) };
        let slice = steps.by_ref().take(*budget).inspect(|_| *budget -= 1);
        let ports = self.tables.take_steps(&entry, slice);
        if ports.is_ok() && steps.peek().is_some() {
            return Ok(None);
        }

        let Some(plan) = write.plan.take() else {
            return ports.and_then(|()| self.tables.end_removal(ip)).map(|()| Some((None, None)));
        };
        let failure = self.tables.put_address(ip, entry, ports, plan.blocks).err();
        let programmed = Programmed {
            claim: self.desired.addresses[&ip].claim.clone(),
            counters: entry.counters,
            attraction: plan.attraction,
            segment: plan.segment,
            blocks: plan.blocks.map_or(0, |blocks| blocks.count),
        };
        let problem = plan.problem.map(|problem| problem.to_string());
        Ok(Some((Some(programmed), failure.map(|error| format!("{error:#}")).or(problem))))
    }
}
