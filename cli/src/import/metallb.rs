//! MetalLB's pools and advertisements.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use lodestone_api::address::networks;
use lodestone_api::{Aggregate, Community, RouteAttributes};
use serde_json::Value;

use super::balancer::{Balancer, SourcePool};
use super::fields::{Fields, Notes};
use super::plan::{ImportPlan, PEER_LABEL};
use super::source::{Objects, SERVICE, SourceKind, items, name, text};
use super::{metallb_peers, selectors};

const GROUP: &str = "metallb.io";
pub const KINDS: [SourceKind; 8] = [
    (GROUP, "IPAddressPool"),
    (GROUP, "L2Advertisement"),
    (GROUP, "BGPAdvertisement"),
    (GROUP, "BGPPeer"),
    (GROUP, "BFDProfile"),
    (GROUP, "Community"),
    (GROUP, "AddressPool"),
    SERVICE,
];
const METALLB: Balancer = Balancer {
    name: "metallb",
    pins: &["metallb.io/loadBalancerIPs", "metallb.universe.tf/loadBalancerIPs"],
    sharing_keys: &["metallb.io/allow-shared-ip", "metallb.universe.tf/allow-shared-ip"],
    obsolete: &["metallb.io/address-pool", "metallb.universe.tf/address-pool"],
    selects_by_label: false,
};
/// The limits of a class's schema.
const MAX_EXCLUDED: usize = 1024;
const MAX_AGGREGATES: usize = 64;

pub fn translate(objects: &Objects, plan: &mut ImportPlan) {
    let notes = plan.notes;
    let mut pools: Vec<_> =
        objects.of("IPAddressPool").filter_map(|object| pool(object, notes)).collect();
    for object in objects.of("AddressPool") {
        notes.add(
            object,
            "spec",
            "This is MetalLB's old form. Turn it into an IPAddressPool first.",
        );
    }
    for object in objects.of("L2Advertisement") {
        let mut fields = notes.spec(object);
        let interfaces: Vec<String> = fields.list("interfaces");
        for pool in advertised(&mut fields, &mut pools) {
            let is_on_any =
                pool.spec.parameters.l2.as_ref().is_some_and(|l2| l2.interfaces.is_empty());
            let all = &mut pool.spec.parameters.l2.get_or_insert_default().interfaces;
            let both =
                all.iter().chain(&interfaces).filter(|_| !is_on_any && !interfaces.is_empty());
            *all = BTreeSet::from_iter(both.cloned()).into_iter().collect();
        }
    }
    let mut peers_by_pool = BTreeMap::<&str, Vec<Vec<String>>>::new();
    for object in objects.of("BGPAdvertisement") {
        let mut fields = notes.spec(object);
        let route = Advertisement::read(&mut fields, objects);
        let peers: Vec<String> = fields.list("peers");
        for pool in advertised(&mut fields, &mut pools) {
            route.add_to(pool, &fields);
            let all = peers_by_pool.entry(name(pool.object)).or_default();
            if all.iter().any(|others| *others != peers) {
                fields.note(
                    "peers",
                    "A class tells all its peers the same, so this goes to those of the \
                     pool's other advertisements too.",
                );
            }
            all.push(peers.clone());
            let chosen = all
                .iter()
                .all(|peers| !peers.is_empty())
                .then(|| selectors::one_of(PEER_LABEL, all.concat()));
            pool.spec.parameters.bgp.get_or_insert_default().peer_selector = chosen;
        }
    }
    metallb_peers::translate(objects, plan);
    METALLB.translate(objects, pools, plan);
}

fn pool<'a>(object: &'a Value, notes: &Notes) -> Option<SourcePool<'a>> {
    let mut pool = SourcePool::new(object)?;
    let mut fields = notes.spec(object);
    let read =
        fields.list::<String>("addresses").iter().try_for_each(|entry| pool.add_range(entry));
    if read.is_err() || pool.ranges.is_empty() {
        let why = read.err().map_or("it has none".into(), |error| error.to_string());
        fields.give_up("addresses", format!("The pool is left out: {why}."));
        return None;
    }
    if fields.take("autoAssign").unwrap_or(true) {
        fields.note(
            "autoAssign",
            "A new Service now needs a claim. To make those automatic, set autoClaim on \
             the class that has the ranges.",
        );
    }
    if fields.take("avoidBuggyIPs").unwrap_or(false) {
        let buggy: Vec<_> = buggy(&pool).take(MAX_EXCLUDED + 1).map(|ip| ip.to_string()).collect();
        match buggy.len() > MAX_EXCLUDED {
            true => fields.note("avoidBuggyIPs", "The pool has too many of them to exclude."),
            false => pool.spec.parameters.exclude = buggy,
        }
    }
    let mut allocation = fields.nested("serviceAllocation");
    let (named, mut selected) =
        (allocation.list::<String>("namespaces"), allocation.list("namespaceSelectors"));
    let by_name = (!named.is_empty()).then(|| selectors::one_of(selectors::NAMESPACE_NAME, named));
    selected.extend(by_name.clone());
    // If the selectors cannot be merged, admit too few namespaces rather than too many.
    pool.spec.namespace_selector = selectors::any_of(&selected).unwrap_or_else(|()| {
        allocation.note(
            "namespaceSelectors",
            "A class has one selector, so only the named namespaces, or else the first \
             selector's, may claim.",
        );
        by_name.or(selected.first().cloned())
    });
    Some(pool)
}

/// The IPv4 addresses that end in 0 or 255.
fn buggy(pool: &SourcePool) -> impl Iterator<Item = IpAddr> {
    pool.ranges.iter().flat_map(|range| {
        let number =
            |ip: &IpAddr| if let IpAddr::V4(ip) = ip { Some(ip.to_bits() >> 8) } else { None };
        let blocks = number(range.start())
            .zip(number(range.end()))
            .into_iter()
            .flat_map(|(first, last)| first..=last);
        let ends = blocks
            .flat_map(|block| [block << 8, block << 8 | 255])
            .map(|bits| Ipv4Addr::from_bits(bits).into());
        ends.filter(|ip| range.contains(ip))
    })
}

/// Returns the pools that an advertisement applies to, after adding its nodes to them. An
/// advertisement that names no pool applies to all.
fn advertised<'p, 'a>(
    fields: &mut Fields,
    pools: &'p mut [SourcePool<'a>],
) -> Vec<&'p mut SourcePool<'a>> {
    let (named, selected): (Vec<String>, Vec<LabelSelector>) =
        (fields.list("ipAddressPools"), fields.list("ipAddressPoolSelectors"));
    let nodes: Vec<LabelSelector> = fields.list("nodeSelectors");
    let is_chosen = |pool: &&mut SourcePool| {
        named.is_empty() && selected.is_empty()
            || named.iter().any(|one| one.trim() == name(pool.object))
            || selected.iter().any(|selector| selectors::matches(selector, pool.object))
    };
    let mut chosen: Vec<_> = pools.iter_mut().filter(is_chosen).collect();
    if chosen.is_empty() {
        fields.note("ipAddressPools", "It is for no pool that was read, so it is left out.");
    }
    chosen.iter_mut().for_each(|pool| pool.add_nodes(nodes.clone()));
    chosen
}

struct Advertisement {
    attributes: RouteAttributes,
    /// For each family, the name of its field and the aggregation length, unless that is a host
    /// route's.
    lengths: [(&'static str, Option<u8>); 2],
}

impl Advertisement {
    fn read(fields: &mut Fields, objects: &Objects) -> Self {
        let mut communities = Vec::new();
        for entry in fields.list::<String>("communities") {
            let mut aliases =
                objects.of("Community").flat_map(|one| items(&one["spec"]["communities"]));
            let value = aliases
                .find(|alias| text(&alias["name"]) == entry.trim())
                .map_or(&*entry, |alias| text(&alias["value"]));
            match value.parse::<Community>() {
                Ok(community) => communities.push(community.to_string()),
                Err(_) => fields.note(
                    "communities",
                    format!("{entry:?} is neither a community nor the name of one."),
                ),
            }
        }
        let attributes = RouteAttributes {
            communities,
            local_pref: fields.take("localPref").filter(|preference| *preference > 0),
        };
        let lengths = [("aggregationLength", 32), ("aggregationLengthV6", 128)]
            .map(|(field, host)| (field, fields.take(field).filter(|length| *length < host)));
        Self { attributes, lengths }
    }

    fn add_to(&self, pool: &mut SourcePool, fields: &Fields) {
        let bgp = pool.spec.parameters.bgp.get_or_insert_default();
        for network in pool.ranges.iter().flat_map(|range| networks(*range.start(), *range.end())) {
            let (field, Some(length)) = self.lengths[usize::from(network.addr().is_ipv6())] else {
                let (all, new) = (&mut bgp.attributes, &self.attributes);
                all.communities =
                    BTreeSet::from_iter([&all.communities[..], &new.communities].concat())
                        .into_iter()
                        .collect();
                if new.local_pref.is_some_and(|preference| {
                    *all.local_pref.get_or_insert(preference) != preference
                }) {
                    fields.note(
                        "localPref",
                        "A class has one, and another advertisement's was taken.",
                    );
                }
                continue;
            };
            fields.note(
                field,
                "Lodestone announces host routes beside the aggregate. MetalLB does not \
                 let a pool shrink below it, so remove it before switching.",
            );
            let covering =
                IpNet::new(network.addr(), length.min(network.prefix_len())).map(|net| net.trunc());
            for prefix in covering.into_iter().flat_map(|net| net.subnets(length)).flatten() {
                let aggregate =
                    Aggregate { prefix: prefix.to_string(), attributes: self.attributes.clone() };
                if bgp.aggregates.len() == MAX_AGGREGATES {
                    fields.note(field, format!("A class has at most {MAX_AGGREGATES} aggregates."));
                    break;
                } else if !bgp.aggregates.contains(&aggregate) {
                    bgp.aggregates.push(aggregate);
                }
            }
        }
    }
}
