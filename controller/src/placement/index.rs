//! The current plan of every address, with the totals that the next plan depends on.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::plan::AddressPlan;
use super::shares::Shares;
use crate::cache::Cache;
use crate::collections::Relation;
use crate::object::Key;
use crate::view::Pool;

#[derive(Default)]
pub struct Placements {
    pub plans: BTreeMap<IpAddr, AddressPlan>,
    pub shares: Shares,
    /// For each class, the Ready nodes with an agent that it selects.
    pub(super) candidates: BTreeMap<String, Vec<String>>,
    /// How many addresses each node is elected for.
    load: BTreeMap<String, usize>,
    /// For each holder and standby, how many of the holder's addresses list that standby first.
    first_standbys: BTreeMap<(String, String), usize>,
    /// How many port blocks of each address each node has asked for.
    demands: BTreeMap<IpAddr, BTreeMap<String, usize>>,
    /// For each node, the addresses whose plans wait for its acknowledgement.
    pub waiting: Relation<String, IpAddr>,
}

impl Placements {
    /// The plans of the addresses that refer to `claim`.
    pub fn of_claim<'a>(
        &'a self,
        cache: &'a Cache,
        claim: &Key,
    ) -> impl Iterator<Item = (IpAddr, &'a AddressPlan)> + use<'a> {
        cache
            .inventory
            .addresses_by_claim
            .get(claim)
            .filter_map(|ip| Some((*ip, self.plans.get(ip)?)))
    }

    pub fn load(&self, node: &str) -> usize {
        self.load.get(node).copied().unwrap_or(0)
    }

    pub fn first_standbys(&self, holder: &str, standby: &str) -> usize {
        self.first_standbys.get(&(holder.into(), standby.into())).copied().unwrap_or(0)
    }

    pub fn demand(&self, ip: IpAddr, node: &str) -> usize {
        self.demands.get(&ip).and_then(|nodes| nodes.get(node)).copied().unwrap_or(0)
    }

    /// Records how many blocks `node` wants. The demand lasts until the node gives up its blocks.
    pub fn set_demand(&mut self, ip: IpAddr, node: &str, blocks: usize) {
        self.demands.entry(ip).or_default().insert(node.into(), blocks);
    }

    /// The nodes that must have been lost if the standby `node` has taken over `ip`: the holder and
    /// the standbys before `node`. Each comes with the lowest incarnation that it can have. Returns
    /// `None` if the list has changed since `revision`, because the node then acted on another
    /// list.
    pub fn lost_before(&self, ip: IpAddr, node: &str, revision: u64) -> Option<Vec<(String, u64)>> {
        let plan = self.plans.get(&ip)?;
        let l2 = plan
            .address
            .l2
            .as_ref()
            .filter(|_| plan.serving.as_ref().is_some_and(|s| s.listed <= revision))?;
        let position = l2.standbys.iter().position(|standby| standby.node == node)?;
        let before =
            l2.standbys[..position].iter().map(|standby| (&standby.node, standby.incarnation));
        let lost = before.chain([(&l2.holder, l2.holder_incarnation)]);
        Some(lost.map(|(node, incarnation)| (node.clone(), incarnation | 1)).collect())
    }

    pub fn set_plan(&mut self, ip: IpAddr, plan: Option<AddressPlan>) -> Option<AddressPlan> {
        let old = self.plans.remove(&ip);
        self.shares.replace(
            ip,
            old.as_ref().and_then(AddressPlan::pool_usage),
            plan.as_ref().and_then(AddressPlan::pool_usage),
        );
        let [before, after] = [&old, &plan].map(|plan| plan.as_ref()?.serving.as_ref());
        for (serving, change) in [(before, -1), (after, 1)] {
            let Some(elected) = serving.and_then(|serving| serving.elected.as_ref()) else {
                continue;
            };
            count(&mut self.load, elected.holder.clone(), change);
            if let Some(first) = elected.failover.standbys.first() {
                count(
                    &mut self.first_standbys,
                    (elected.holder.clone(), first.node.clone()),
                    change,
                );
            }
        }
        if let Some(mut demands) = self.demands.remove(&ip)
            && let Some(blocks) = after.and_then(|serving| serving.blocks.as_ref())
        {
            demands.retain(|node, _| blocks.granted.iter().any(|grant| grant.node == *node));
            self.demands.insert(ip, demands);
        }
        let [before, after] = [before, after]
            .map(|serving| serving.into_iter().flat_map(|s| s.awaited.iter().cloned()));
        self.waiting.relink(&ip, before, after);
        self.plans.extend(plan.map(|plan| (ip, plan)));
        old
    }

    pub fn refresh_candidates(&mut self, cache: &Cache) {
        let of_class = |(class, pool): (&String, &Pool)| {
            let is_one = |name: &&String| {
                cache
                    .nodes
                    .objects
                    .get(*name)
                    .is_some_and(|n| n.ready && pool.nodes.matches(&n.labels))
            };
            (class.clone(), cache.nodes.links.keys().filter(is_one).cloned().collect())
        };
        self.candidates = cache.inventory.pools.iter().map(of_class).collect();
    }
}

fn count<K: Ord>(counts: &mut BTreeMap<K, usize>, key: K, change: isize) {
    let count = counts.remove(&key).unwrap_or(0).saturating_add_signed(change);
    counts.extend((count > 0).then_some((key, count)));
}
