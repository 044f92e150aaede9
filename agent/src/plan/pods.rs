//! The map entries for this node's pods.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use bytemuck::Zeroable;
use ipnet::IpNet;
use lodestone_ebpf::{Destination, Exit, Ip, Pod, PodLink};
use lodestone_netfilter::{Addresses, Policy};
use lodestone_proto::agent::pod::Mode;

use super::{Sandboxes, World};
use crate::desired::{self, Destinations};

/// Never routed off the link, whatever the cluster's networks are.
const LOCAL_NETWORKS: [&str; 5] =
    ["169.254.0.0/16", "224.0.0.0/4", "255.255.255.255/32", "fe80::/10", "ff00::/8"];

#[derive(Clone, Default, PartialEq)]
pub struct Entries {
    /// Every pod's addresses. Only some of them need be in the maps.
    pub pods: BTreeMap<Ip, Pod>,
    pub links: BTreeMap<u32, PodLink>,
    pub destinations: BTreeMap<Destination, u8>,
}

fn ordinary(sandboxes: &Sandboxes) -> BTreeMap<Ip, Pod> {
    // If two have one address, the later link's is the live one.
    let pods = sandboxes.iter().flat_map(|(link, sandbox)| {
        let pod = Pod::ordinary(*link, sandbox.routed_on);
        sandbox.pod.addresses.iter().map(move |ip| (Ip::from(*ip), pod))
    });
    pods.collect()
}

/// With no word from the controller, what is there stays, for the links that still exist.
pub fn carried_over(
    before: &Entries,
    sandboxes: &Sandboxes,
    exists: impl Fn(u32) -> bool,
) -> Entries {
    let mut entries = before.clone();
    entries.links.retain(|link, _| exists(*link));
    for (link, sandbox) in sandboxes {
        let has_them = sandbox.has_other_programs.into();
        entries.links.entry(*link).and_modify(|pod| pod.has_other_programs = has_them);
    }
    entries.destinations.retain(|key, _| exists(key.link));
    entries.pods.retain(|_, pod| entries.links.contains_key(&pod.link));
    for (ip, pod) in ordinary(sandboxes) {
        if entries.pods.get(&ip).is_none_or(|kept| kept.link < pod.link) {
            entries.pods.insert(ip, pod);
        }
    }
    entries
}

/// `withheld` are links whose pods are no longer listed, but may only have been deleted by force
/// and still be running. They stay blocked. `counters` gives a public address's index.
pub fn plan(
    world: &World,
    withheld: &BTreeMap<u32, PodLink>,
    counters: impl Fn(&Ip) -> Option<u32>,
) -> Entries {
    let mut entries = Entries { pods: ordinary(world.sandboxes), ..Entries::default() };
    for (link, before) in withheld {
        entries
            .links
            .insert(*link, PodLink { has_destinations: 0, applies_by_default: 1, ..*before });
    }
    for (link, sandbox) in world.sandboxes {
        let Some(pod) = world.desired.pods.get(&sandbox.pod.uid) else { continue };
        let own = |v4| sandbox.pod.addresses.iter().find(|ip| ip.is_ipv4() == v4).copied();
        let Destinations { included, excluded } = &pod.destinations;
        let pod_link = PodLink {
            addresses: [true, false].map(|v4| own(v4).map(Ip::from).unwrap_or_default()),
            is_gateway: (pod.mode == Mode::Gateway).into(),
            has_other_programs: sandbox.has_other_programs.into(),
            has_destinations: (!included.is_empty() || !excluded.is_empty()).into(),
            applies_by_default: included.is_empty().into(),
        };
        entries.links.insert(*link, pod_link);
        // The longest prefix decides in the tree, but an exclusion must win whatever its length.
        let included = included.iter().filter(|net| !excluded.iter().any(|e| e.contains(*net)));
        entries.destinations.extend(included.map(|network| (key(*link, network), 1)));
        entries.destinations.extend(excluded.iter().map(|network| (key(*link, network), 0)));
    }
    for (ip, entry) in
        entries.pods.iter_mut().filter(|(_, pod)| entries.links.contains_key(&pod.link))
    {
        let uid = &world.sandboxes[&entry.link].pod.uid;
        let exit = world.desired.pods.get(uid).and_then(|pod| exit(world, uid, pod, ip));
        entry.exit = Exit::BLOCKED;
        if let Some((exit, public, grant)) = exit
            && let Some(counters) = counters(&public)
        {
            *entry = Pod { exit, counters, grant, leaves_as: public, ..*entry };
        }
    }
    entries
}

/// The address must agree that it is this pod's, or this node's to share.
fn exit(world: &World, uid: &str, pod: &desired::Pod, own: &Ip) -> Option<(Exit, Ip, u32)> {
    let public = *pod.leaves_as.iter().find(|public| public.is_v4() == own.is_v4())?;
    let address = world.desired.addresses.get(&public)?;
    if pod.mode == Mode::Whole {
        address.pod.as_ref().filter(|whole| whole.uid == uid).map(|_| (Exit::WHOLE, public, 0))
    } else {
        address.blocks_of(world.node).first().map(|first| (Exit::SHARED, public, (*first).into()))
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

/// What netfilter must do for the maps as they are. `internal` are the keys of those networks.
pub fn netfilter<'a>(
    entries: &Entries,
    internal: impl Iterator<Item = &'a Destination>,
    uplinks: BTreeSet<u32>,
) -> Policy {
    let listed = |link: u32, pod: &PodLink| {
        let first = Destination { link, ..Destination::zeroed() };
        let keys = entries.destinations.range(first..).take_while(|(key, _)| key.link == link);
        let mut networks: Vec<_> = keys.map(|(key, applies)| (network(key), *applies)).collect();
        // The longest prefix decides.
        networks.sort_by_key(|(network, _)| network.prefix_len());
        let mut listed =
            if pod.applies_by_default == 0 { Addresses::default() } else { Addresses::all() };
        networks.into_iter().for_each(|(network, applies)| listed.set(network, applies != 0));
        listed
    };
    let pods = entries.pods.iter().filter_map(|(ip, pod)| {
        let link = entries.links.get(&pod.link)?;
        Some(((*ip).into(), (link.has_destinations != 0).then(|| listed(pod.link, link))))
    });
    Policy { pods: pods.collect(), internal: internal.map(network).collect(), uplinks }
}

fn network(key: &Destination) -> IpNet {
    let host = IpNet::from(IpAddr::from(key.address()));
    IpNet::new_assert(host.addr(), host.prefix_len() - key.host_bits())
}

pub fn key(link: u32, network: &IpNet) -> Destination {
    let host_bits = network.max_prefix_len() - network.prefix_len();
    Destination::new(link, &network.network().into(), host_bits)
}
