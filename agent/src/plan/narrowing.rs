//! Pods whose identities have stopped applying to some destinations, or to all.
//!
//! Our nftables rules and conntrack keep masquerade away from a pod's connections. If the maps
//! stopped translating those first, they would leave with the pod's private address. So a pod is
//! blocked until netfilter has let go of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lodestone_ebpf::{LocalPod, PodLink, SnatMode};
use lodestone_netfilter::{Addresses, Policy};

use super::pods::PodEntries;

#[derive(Default)]
pub struct Narrowings {
    by_link: BTreeMap<u32, Narrowing>,
    /// Counts the narrowings that have begun.
    revision: u64,
    /// Counts those that have ended.
    ended: u64,
    /// The last revision that netfilter has followed.
    followed: u64,
}

struct Narrowing {
    /// The destinations that the identity has both before and after.
    kept: Arc<Addresses>,
    revision: u64,
}

impl Narrowings {
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Grows whenever [`Self::apply`] may give another result.
    pub fn changes(&self) -> u64 {
        self.revision + self.ended
    }

    pub fn set_followed(&mut self, revision: u64) {
        self.followed = revision;
    }

    pub fn is_deferred(&self, link: u32) -> bool {
        self.by_link.get(&link).is_some_and(|narrowing| narrowing.revision > self.followed)
    }

    /// Blocks each pod whose narrowing in `planned` netfilter has yet to follow.
    pub fn defer(&mut self, planned: &mut PodEntries, written: &PodEntries) {
        let mut earlier = std::mem::take(&mut self.by_link);
        let live = BTreeSet::from_iter(planned.pods.values().map(|pod| pod.link));
        for (link, old) in written.links.iter().filter(|(link, _)| live.contains(link)) {
            let Some(kept) = kept(*link, planned, written) else { continue };
            let narrowing =
                earlier.remove(link).filter(|one| one.kept == kept).unwrap_or_else(|| {
                    self.revision += 1;
                    Narrowing { kept, revision: self.revision }
                });
            self.by_link.insert(*link, narrowing);
            if self.is_deferred(*link) {
                block(*link, old, planned, written);
            }
        }
        self.ended += earlier.len() as u64;
        planned.drop_unused_lists();
    }

    /// Takes the lost destinations out of a policy that was made from `written`.
    pub fn apply(&self, policy: &mut Policy, written: &PodEntries) {
        for (ip, listed) in &mut policy.pods {
            let link = written.pods[&(*ip).into()].link;
            if let Some(narrowing) = self.by_link.get(&link) {
                *listed = Some(narrowing.kept.clone());
            }
        }
    }
}

/// The destinations that the pod on `link` keeps, if it loses any.
fn kept(link: u32, planned: &PodEntries, written: &PodEntries) -> Option<Arc<Addresses>> {
    if !planned.links.contains_key(&link) {
        return Some(Arc::default());
    }
    let (new, old) = (planned.list_of(link)?, written.list_of(link));
    if old == Some(new) {
        return None;
    }
    let old = old.map_or_else(|| Addresses::all().into(), |list| list.addresses.clone());
    let kept = old.intersection(&new.addresses);
    (kept != *old).then(|| kept.into())
}

/// Drops the pod's packets to and from all its old destinations. A reply that was let in would leave
/// a conntrack entry of its own, under which the pod's next packets would not be masqueraded.
fn block(link: u32, old: &PodLink, planned: &mut PodEntries, written: &PodEntries) {
    for pod in planned.pods.values_mut().filter(|pod| pod.link == link) {
        *pod = LocalPod { snat: SnatMode::BLOCKED, ..LocalPod::ordinary(link, pod.routed_on) };
    }
    planned.lists.extend(written.list_of(link).map(|list| (old.destinations(link), list.clone())));
    let PodLink { has_destinations, applies_by_default, list, .. } = *old;
    let new = planned.links.entry(link).or_insert(*old);
    *new = PodLink { has_destinations, applies_by_default, list, ..*new };
}
