//! Plans the affected addresses again, and queues the writes that their new plans call for.

use std::collections::BTreeSet;
use std::net::IpAddr;

use lodestone_api::condition::READY;

use super::checks;
use super::now::Now;
use super::pacing::Pacing;
use super::queue::Urgency;
use super::scheduler::Scheduler;
use super::state::State;
use super::subject::Subject;
use crate::cache::Affected;
use crate::desired::{Changes, outbound};
use crate::object::Kind;
use crate::placement::{AddressPlan, planner};
use crate::view::PublicIPExt;

/// One pass over the affected addresses.
pub struct AddressPass<'a> {
    pub state: &'a mut State,
    pub scheduler: &'a mut Scheduler,
    pub pacing: &'a mut Pacing,
    /// Counts the addresses that standbys have taken over.
    pub takeovers: &'a mut u64,
}

impl AddressPass<'_> {
    pub fn run(&mut self, affected: &mut Affected, changes: &mut Changes, now: Now) {
        let is_first = changes.revision == 1;
        let mut addresses = Vec::from_iter(&affected.plans | &affected.addresses);
        if is_first {
            // Claims that were Ready go first, so they keep their room in the nodes' tables.
            let inventory = &self.state.cache.inventory;
            let claim = |ip: &IpAddr| inventory.claim_of(inventory.public_ips.get(ip)?);
            addresses.sort_by_cached_key(|ip| !claim(ip).is_some_and(|claim| claim.is(READY)));
        }
        let mut waiting = BTreeSet::new();
        for ip in addresses {
            let pool_usage = |state: &State| {
                state.placements.plans.get(&ip).and_then(AddressPlan::pool_usage).cloned()
            };
            let (before, is_changed) = (pool_usage(self.state), affected.addresses.contains(&ip));
            self.plan_address(ip, affected, changes, now);
            let after = pool_usage(self.state).unwrap_or_default();
            if is_changed && !is_first {
                self.pacing.charge(&after.namespace, after.load, now.monotonic);
            }
            if let Some(before) =
                before.filter(|before| before.load.least(after.load) != before.load)
            {
                waiting.extend(self.state.placements.shares.waiting(&before.namespace));
            }
        }
        waiting.into_iter().for_each(|ip| self.plan_address(ip, affected, changes, now));
        while !affected.checks.is_empty() {
            let decided = checks::update(self.state, affected, changes);
            decided.into_iter().for_each(|ip| self.plan_address(ip, affected, changes, now));
        }
    }

    fn plan_address(
        &mut self,
        ip: IpAddr,
        affected: &mut Affected,
        changes: &mut Changes,
        now: Now,
    ) {
        /// The parts of a plan that statuses show, apart from which nodes are elected.
        fn shown(plan: Option<&AddressPlan>) -> impl PartialEq {
            let serving = plan.and_then(|plan| plan.serving.as_ref());
            serving.map(|s| (&s.workloads, s.elected.is_some(), &s.blocks, &s.unready, &s.shortage))
        }
        let State { cache, selections, fleet, placements, .. } = self.state;
        let plan = planner::plan(cache, selections, fleet, placements, ip, changes.revision);
        let old = placements.set_plan(ip, plan);
        let (old, new) = (old.as_ref(), placements.plans.get(&ip));
        let [before, after] = [old, new].map(|plan| plan.map(|plan| &plan.address));
        let required_revision =
            new.and_then(|plan| plan.serving.as_ref()).map(|serving| serving.required_revision);
        if before != after || required_revision == Some(changes.revision) {
            changes.addresses.push((ip, after.cloned()));
        }
        let needs_a_check = |plan: Option<&AddressPlan>| {
            plan.and_then(|plan| plan.serving.as_ref()).is_some_and(|s| s.needs_a_check)
        };
        if needs_a_check(old) != needs_a_check(new) || affected.addresses.contains(&ip) {
            affected.checks.insert(ip);
        }
        outbound::touch_pods(selections, [old, new], affected);
        let Some(public_ip) = cache.inventory.public_ips.get(&ip) else { return };
        if shown(old) != shown(new) {
            affected.addresses.insert(ip);
            affected.claims.extend(public_ip.claim_key());
        }
        let Some(serving) = new.and_then(|plan| plan.serving.as_ref()) else { return };
        if serving.blocks.as_ref() != public_ip.port_blocks() {
            self.scheduler.queue.push(Subject::Address(ip), Urgency::Urgent);
        } else if old
            .and_then(|old| old.serving.as_ref())
            .map(|old| (&old.elected, &old.announcers))
            != Some((&serving.elected, &serving.announcers))
        {
            self.scheduler.queue.push(Subject::Address(ip), Urgency::Background);
        }
        if let Some((cause, claim)) =
            serving.takeover.as_ref().zip(cache.inventory.claim_of(public_ip))
        {
            *self.takeovers += 1;
            self.scheduler.events.emit(Kind::Claim, &claim.metadata, "Warning", cause, now.wall);
        }
    }
}
