//! Elects the holder of an address, which answers ARP or NDP for it, and the holder's standbys.
//!
//! Agents decide that a node is lost and take over without the controller, which only records the
//! result. The moves that the controller makes itself are planned ones, between nodes that are up.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;

use lodestone_api::{Failover, Standby};
use lodestone_failover::succession::is_lost;

use super::elected::Elected;
use super::index::Placements;
use crate::cache::Cache;
use crate::fleet::Fleet;
use crate::view::{LinkView, NodeView, Preference};

const MAX_STANDBYS: usize = 3;

/// A node's preference, and whether it lacks the endpoints that `externalTrafficPolicy: Local` asks
/// for. Lower is better.
type Rank = (Preference, bool);
const BEST: Rank = (Preference::Schedulable, false);

pub struct Election<'a> {
    pub cache: &'a Cache,
    pub fleet: &'a Fleet,
    pub placements: &'a Placements,
    pub ip: IpAddr,
    pub class: &'a str,
    /// The class's `l2.interfaces`.
    pub interfaces: &'a [String],
    /// The nodes that run the address's pods. They must acknowledge the address before it is
    /// announced.
    pub serving: &'a BTreeSet<&'a String>,
    /// The nodes that `externalTrafficPolicy: Local` asks for. Empty means any.
    pub preferred: &'a BTreeSet<&'a String>,
    /// The revision that first had the address's ports.
    pub staged: u64,
}

impl Election<'_> {
    /// Returns the elected nodes, and the nodes whose acknowledgements a change of holder waits
    /// for. The incumbent stays until a better node is ready, so no edit leaves the address without
    /// a holder.
    pub fn run(&self, incumbent: Option<Elected>) -> (Option<Elected>, BTreeSet<String>) {
        let incumbent =
            incumbent.filter(|elected| self.cache.nodes.objects.contains_key(&elected.holder));
        let incumbent = incumbent.map(|elected| self.with_standbys(elected));
        let fit =
            incumbent.as_ref().filter(|old| self.is_fit(&old.holder) && !self.is_abandoned(old));
        let to_beat = fit.map(|elected| self.rank(&elected.holder));
        if to_beat == Some(BEST) {
            return (incumbent, BTreeSet::new());
        }
        let lags = |node: &str| {
            self.fleet.answers(self.cache, node) && self.fleet.acked(node) < self.staged
        };
        // An agent attaches the datapath to a link once it is told of an address there, so a node
        // that has not acknowledged yet is still a candidate.
        let is_candidate = |node: &&String| {
            self.link(node).is_some_and(|link| link.is_hooked() || lags(node))
                && to_beat.is_none_or(|rank| self.rank(node) < rank)
        };
        let candidates = self.candidates().filter(is_candidate);
        let Some(best) =
            candidates.min_by_key(|node| (self.rank(node), self.placements.load(node)))
        else {
            return (incumbent, BTreeSet::new());
        };
        // Only a first election waits for the pods' nodes. In a move, the address is already
        // announced or is failing.
        let serving = self.serving.iter().copied().filter(|_| incumbent.is_none());
        let awaited: BTreeSet<_> =
            serving.chain([best]).filter(|node| lags(node)).cloned().collect();
        if !awaited.is_empty() {
            return (incumbent, awaited);
        }
        let standbys = incumbent.map(|old| old.failover.standbys).unwrap_or_default();
        let failover = Failover { holder_life: self.cache.nodes.incarnation(best), standbys };
        (Some(self.with_standbys(Elected { holder: best.clone(), failover })), awaited)
    }

    /// Repairs the list of standbys. Any of them may have taken over without the controller knowing
    /// yet, so those that stay keep their order, and one that was lost goes behind them.
    fn with_standbys(&self, Elected { holder, mut failover }: Elected) -> Elected {
        let Self { cache, fleet, placements, .. } = *self;
        let worst = self.rank(&holder).0.max(Preference::Cordoned);
        let may_stand_by =
            |node: &str| node != holder && self.is_fit(node) && self.rank(node).0 <= worst;
        // A takeover needs a running agent, so a node whose agent is overdue ranks last.
        let rank = |node: &str| (fleet.is_overdue(node), self.rank(node));
        let (mut list, dropped): (Vec<_>, Vec<_>) =
            (failover.standbys.into_iter()).partition(|standby| {
                may_stand_by(&standby.node)
                    && cache.nodes.incarnation(&standby.node) <= standby.life
            });
        if list.len() < MAX_STANDBYS
            || list.iter().any(|standby| rank(&standby.node) != (false, BEST))
        {
            let is_new = |node: &&String| {
                list.iter().all(|standby| standby.node != **node)
                    && may_stand_by(node)
                    && self.link(node).is_some_and(LinkView::is_hooked)
            };
            let mut new: Vec<_> = self.candidates().filter(is_new).collect();
            new.sort_by_cached_key(|node| {
                let is_back = dropped.iter().any(|standby| standby.node == **node);
                let back_since = if is_back { cache.nodes.incarnation(node) } else { u64::MAX };
                (back_since, placements.first_standbys(&holder, node), self.tie_breaker(node))
            });
            list.extend(
                new.into_iter().map(|node| Standby {
                    node: node.clone(),
                    life: cache.nodes.incarnation(node),
                }),
            );
            list.sort_by_cached_key(|standby| rank(&standby.node));
            list.truncate(MAX_STANDBYS);
        }
        failover.standbys = list;
        Elected { holder, failover }
    }

    /// A hash that breaks ties between nodes differently for each address.
    fn tie_breaker(&self, node: &str) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.ip, node).hash(&mut hasher);
        hasher.finish()
    }

    fn rank(&self, name: &str) -> Rank {
        let node = self.cache.nodes.objects.get(name);
        let preference = node.map_or(Preference::Schedulable, NodeView::preference);
        (preference, !self.preferred.is_empty() && !self.preferred.contains(&name.to_owned()))
    }

    /// The nodes that may newly become holder or standby. Staying one needs only `is_fit`.
    fn candidates(&self) -> impl Iterator<Item = &String> {
        let selected = self.placements.candidates.get(self.class).into_iter().flatten();
        selected.filter(|node| self.fleet.answers(self.cache, node))
    }

    /// Whether `node` may stay holder or standby. An agent that has just restarted may not report
    /// its hooks yet, so a missing hook counts only if the agent also reports a problem with the
    /// address.
    fn is_fit(&self, node: &str) -> bool {
        let reports_problem = || self.fleet.problems(self.ip).any(|(reporter, _)| reporter == node);
        !is_lost(self.cache.nodes.incarnation(node))
            && self.link(node).is_some_and(|link| link.is_hooked() || !reports_problem())
    }

    /// Whether the controller must replace a holder that no standby has taken over from. The
    /// holder's Node is not Ready and its agent is overdue, and either no standby is connected or
    /// the holder answers no probes. The standbys may lack the witness that they need to take over
    /// by themselves.
    fn is_abandoned(&self, Elected { holder, failover }: &Elected) -> bool {
        let is_watched = failover.standbys.iter().any(|one| self.fleet.is_connected(&one.node));
        !self.cache.nodes.is_ready(holder)
            && self.fleet.is_overdue(holder)
            && (!is_watched || self.fleet.is_unheard(self.cache, holder))
    }

    /// The link that the node would answer on, or `None` if it has none or the class does not
    /// select it.
    fn link(&self, name: &str) -> Option<&LinkView> {
        let (node, pool) =
            self.cache.nodes.objects.get(name).zip(self.cache.inventory.pools.get(self.class))?;
        link(self.cache, name, self.ip, self.interfaces)
            .filter(|_| pool.nodes.matches(&node.labels))
    }
}

/// Chooses the link on which `node` would answer for `ip`: one of those `named`, or else the one
/// whose subnet has `ip`. The link with the default route is chosen only if `ip` is on no node's
/// subnet, because otherwise this node is off the address's segment.
pub fn link<'a>(
    cache: &'a Cache,
    node: &str,
    ip: IpAddr,
    named: &[String],
) -> Option<&'a LinkView> {
    let best = |test: &dyn Fn(&LinkView) -> bool| {
        cache
            .nodes
            .links_of(node)
            .iter()
            .filter(|link| test(link))
            .min_by_key(|link| !link.is_hooked())
    };
    if !named.is_empty() {
        best(&|link| named.contains(&link.reported.name))
    } else if cache.networks.segments.iter().any(|segment| segment.contains(&ip)) {
        best(&|link| link.subnets.iter().any(|subnet| subnet.contains(&ip)))
    } else {
        best(&|link| link.gateways.iter().any(|gateway| gateway.is_ipv4() == ip.is_ipv4()))
    }
}
