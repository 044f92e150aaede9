//! The map entries for this node's pods.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use lodestone_ebpf::{Ip, LocalPod, PodLink, PrefixKey, SnatMode};
use lodestone_netfilter::Policy;
use lodestone_proto::agent::pod::Mode;

use super::{PlanInputs, Sandboxes};
use crate::desired::{self, Destinations};

/// These are never routed off the link, so no identity applies to them in any cluster.
const LOCAL_NETWORKS: [&str; 5] =
    ["169.254.0.0/16", "224.0.0.0/4", "255.255.255.255/32", "fe80::/10", "ff00::/8"];

#[derive(Clone, Default, PartialEq)]
pub struct PodEntries {
    /// Every pod's addresses. Only some of them need be in the maps.
    pub pods: BTreeMap<Ip, LocalPod>,
    pub links: BTreeMap<u32, PodLink>,
    pub lists: Lists,
}

/// Destination lists, by [`PodLink::destinations`].
pub type Lists = BTreeMap<u32, Arc<Destinations>>;

impl PodEntries {
    /// The destinations of the pod on `link`, if its identity has a list.
    pub fn list_of(&self, link: u32) -> Option<&Arc<Destinations>> {
        self.lists.get(&self.links.get(&link)?.destinations(link))
    }

    pub fn drop_unused_lists(&mut self) {
        let names = self.links.iter().map(|(link, pod)| pod.destinations(*link));
        let used = BTreeSet::from_iter(names);
        self.lists.retain(|name, _| used.contains(name));
    }

    /// Removes a list, so that its identities apply to every destination. Returns their pods'
    /// links.
    pub fn drop_list(&mut self, name: u32) -> Vec<u32> {
        self.lists.remove(&name);
        let users = self.links.iter_mut().filter(|(link, pod)| pod.destinations(**link) == name);
        let widen = |(link, pod): (&u32, &mut PodLink)| {
            *pod = everywhere(pod);
            *link
        };
        users.map(widen).collect()
    }

    /// Returns the list's number. A changed list gets a new number, so that a link switches to it
    /// in one atomic write.
    fn number(&mut self, list: &Arc<Destinations>, before: &Lists) -> u16 {
        let name = PodLink::list_name;
        let mut known = self.lists.range(name(1)..).chain(before.range(name(1)..));
        let same =
            known.find(|(_, other)| *other == list).map(|(found, _)| (found - name(0)) as u16);
        let is_free = |number: &u16| {
            !self.lists.contains_key(&name(*number)) && !before.contains_key(&name(*number))
        };
        let number = same.or_else(|| (1..u16::MAX).find(is_free)).unwrap_or(u16::MAX);
        self.lists.insert(name(number), list.clone());
        number
    }
}

fn everywhere(pod: &PodLink) -> PodLink {
    PodLink { has_destinations: 0, applies_by_default: 1, list: 0, ..*pod }
}

pub fn ordinary(sandboxes: &Sandboxes) -> BTreeMap<Ip, LocalPod> {
    // If two pods have the same address, the one with the newer link is the live one.
    let pods = sandboxes.iter().flat_map(|(link, sandbox)| {
        let pod = LocalPod::ordinary(*link, sandbox.routed_on);
        sandbox.pod.addresses.iter().map(move |ip| (Ip::from(*ip), pod))
    });
    pods.collect()
}

/// The plan before the first snapshot: keep the existing entries whose links still exist.
pub fn carried_over(
    before: &PodEntries,
    sandboxes: &Sandboxes,
    exists: impl Fn(u32) -> bool,
) -> PodEntries {
    let mut entries = before.clone();
    entries.links.retain(|link, _| exists(*link));
    for (link, sandbox) in sandboxes {
        let has_them = sandbox.has_other_programs.into();
        entries.links.entry(*link).and_modify(|pod| pod.has_other_programs = has_them);
    }
    entries.drop_unused_lists();
    entries.pods.retain(|_, pod| entries.links.contains_key(&pod.link));
    for (ip, pod) in ordinary(sandboxes) {
        if entries.pods.get(&ip).is_none_or(|kept| kept.link < pod.link) {
            entries.pods.insert(ip, pod);
        }
    }
    entries
}

/// `withheld` has the links of pods that the controller no longer lists. They stay blocked, as a
/// pod that was deleted by force may still be running. `counters` gives the index of an address's
/// counters.
pub fn plan(
    inputs: &PlanInputs,
    withheld: &BTreeMap<u32, PodLink>,
    written: &Lists,
    counters: impl Fn(&Ip) -> Option<u32>,
) -> PodEntries {
    let mut entries = PodEntries { pods: ordinary(inputs.sandboxes), ..PodEntries::default() };
    entries.links.extend(withheld.iter().map(|(link, before)| (*link, everywhere(before))));
    for (link, sandbox) in inputs.sandboxes {
        let Some(pod) = inputs.desired.pods.get(&sandbox.pod.uid) else { continue };
        let own = |v4| sandbox.pod.addresses.iter().find(|ip| ip.is_ipv4() == v4).copied();
        let list = pod.destinations.as_ref();
        let pod_link = PodLink {
            addresses: [true, false].map(|v4| own(v4).map(Ip::from).unwrap_or_default()),
            is_gateway: (pod.mode == Mode::Gateway).into(),
            has_other_programs: sandbox.has_other_programs.into(),
            has_destinations: list.is_some().into(),
            applies_by_default: list.is_none_or(|list| list.applies_by_default).into(),
            list: list.map_or(0, |list| entries.number(list, written)),
        };
        entries.links.insert(*link, pod_link);
    }
    for (ip, entry) in
        entries.pods.iter_mut().filter(|(_, pod)| entries.links.contains_key(&pod.link))
    {
        let uid = &inputs.sandboxes[&entry.link].pod.uid;
        let found = inputs.desired.pods.get(uid).and_then(|pod| translation(inputs, uid, pod, ip));
        entry.snat = SnatMode::BLOCKED;
        if let Some((snat, public, grant)) = found
            && let Some(counters) = counters(&public)
        {
            let has_destinations = entries.links[&entry.link].has_destinations.into();
            *entry =
                LocalPod { snat, counters, grant, has_destinations, leaves_as: public, ..*entry };
        }
    }
    entries
}

/// The pod's SNAT mode, public address and port grant. Returns `None` unless the address's own
/// entry agrees that it belongs to this pod, or has port blocks on this node.
fn translation(
    inputs: &PlanInputs,
    uid: &str,
    pod: &desired::IdentityPod,
    own: &Ip,
) -> Option<(SnatMode, Ip, u32)> {
    let public = *pod.leaves_as.iter().find(|public| public.is_v4() == own.is_v4())?;
    let address = inputs.desired.addresses.get(&public)?;
    if pod.mode == Mode::OneToOne {
        address
            .pod
            .as_ref()
            .filter(|owner| owner.uid == uid)
            .map(|_| (SnatMode::ONE_TO_ONE, public, 0))
    } else {
        address
            .blocks_of(inputs.node)
            .first()
            .map(|first| (SnatMode::SHARED, public, (*first).into()))
    }
}

/// The destinations that no identity applies to.
pub fn internal(
    cluster: impl Iterator<Item = IpNet>,
    own_addresses: &BTreeSet<IpAddr>,
) -> BTreeSet<IpNet> {
    let local = LOCAL_NETWORKS.iter().filter_map(|network| network.parse().ok());
    let all = cluster.chain(local).chain(own_addresses.iter().map(|ip| IpNet::from(*ip)));
    IpNet::aggregate(&all.collect()).into_iter().collect()
}

/// The netfilter policy that matches the entries in the maps.
pub fn netfilter(
    entries: &PodEntries,
    internal: impl Iterator<Item = IpNet>,
    uplinks: BTreeSet<u32>,
) -> Policy {
    let pods = entries.pods.iter().filter(|(_, pod)| entries.links.contains_key(&pod.link));
    let pods = pods.map(|(ip, pod)| {
        ((*ip).into(), entries.list_of(pod.link).map(|list| list.addresses.clone()))
    });
    Policy { pods: pods.collect(), internal: internal.collect(), uplinks }
}

pub fn network(key: &PrefixKey) -> IpNet {
    let host = IpNet::from(IpAddr::from(key.address()));
    IpNet::new_assert(host.addr(), host.prefix_len() - key.host_bits())
}

pub fn key(link: u32, network: &IpNet) -> PrefixKey {
    let host_bits = network.max_prefix_len() - network.prefix_len();
    PrefixKey::new(link, &network.network().into(), host_bits)
}
