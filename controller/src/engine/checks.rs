//! Brings the checks of the affected addresses up to date, and notes what waits for their verdicts.

use std::collections::BTreeSet;
use std::mem;
use std::net::IpAddr;

use super::state::State;
use crate::cache::{Affected, Verdict};
use crate::desired::Changes;
use crate::placement::checks;

/// Returns the addresses whose verdicts have changed, which must be planned again.
pub fn update(state: &mut State, affected: &mut Affected, changes: &mut Changes) -> Vec<IpAddr> {
    let State { cache, allocations, fleet, placements, .. } = state;
    let mut decided = BTreeSet::new();
    for ip in mem::take(&mut affected.checks) {
        let new = checks::plan(cache, fleet, placements, ip, changes.revision);
        let conflicts = &mut cache.conflicts;
        let before = conflicts.verdict(ip);
        let old = conflicts.checks.remove(&ip).and_then(|check| check.request);
        let request = new.as_ref().and_then(|check| check.request.clone());
        conflicts.checks.extend(new.map(|check| (ip, check)));
        if request != old {
            changes.checks.push((ip, request));
        }
        let after = conflicts.verdict(ip);
        let prober = conflicts.checks.get(&ip).and_then(|check| check.request.as_ref());
        let found = prober.and_then(|request| fleet.rival(&request.node, ip));
        if let Some(mac) = found.filter(|_| after == Verdict::Used)
            && conflicts.rivals.insert(ip, mac.clone()).is_none()
        {
            cache.touch_users_of(ip, affected);
            decided.insert(ip);
        } else if after == Verdict::Unused && conflicts.rivals.remove(&ip).is_some() {
            affected.checks.insert(ip);
            affected.claims.extend(allocations.unbound.iter().cloned());
            cache.touch_users_of(ip, affected);
            decided.insert(ip);
        } else if after != before && conflicts.checks.contains_key(&ip) {
            affected.claims.extend(cache.inventory.claims_by_address.get(&ip).cloned());
            decided.insert(ip);
        }
    }
    decided.into_iter().collect()
}
