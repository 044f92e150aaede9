//! The table that a [`Policy`] calls for. Each rule that names an address exists once per family.
//!
//! ```text
//! table inet lodestone {
//!     chain scope {                                  # accepts what no identity applies to
//!         daddr @internal accept
//!         meta priority set CHECKED
//!         saddr @pods_N  daddr != @destinations_N  accept
//!     }
//!     chain exempt   { nat postrouting, first:  saddr @pods jump scope;  saddr @pods snat to saddr }
//!     chain outbound { postrouting, before nat: saddr @pods jump leaving }
//!     chain leaving  {
//!         jump scope
//!         ct direction reply accept
//!         oif != @uplinks jump unhooked_link
//!         ct reply daddr != @pods jump masqueraded   # opened before the pod had its identity
//!     }
//!     chain inbound  { input: saddr @pods, daddr is another host's: jump scope, then jump proxied }
//!     chain unhooked_link, masqueraded, proxied { saddr POD counter drop }
//! }
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;

use lodestone_ebpf::{CHECKED_PRIORITY, DropReason};
use netlink_packet_netfilter::nftables::{InetHookNumber, MetaKey};

use crate::expression::{
    IpVersion, Rule, accept, count_and_drop, equals, is_a_reply, is_for_another_host, is_in,
    is_not_in, jump, meta, set_priority,
};
use crate::policy::{Addresses, Policy};

/// The reasons for which the rules drop. Each has a chain named by its label, with a counter per
/// pod.
pub const DROPS: [DropReason; 3] =
    [DropReason::UnhookedLink, DropReason::Masqueraded, DropReason::Proxied];

/// The chains that netfilter calls: name, type, hook and priority.
pub const BASE_CHAINS: [(&str, &str, InetHookNumber, i32); 3] = [
    // The kernel allows a NAT chain no earlier priority than this.
    ("exempt", "nat", InetHookNumber::PostRouting, -199),
    ("outbound", "filter", InetHookNumber::PostRouting, 90),
    ("inbound", "filter", InetHookNumber::LocalIn, 0),
];

const UPLINKS: &str = "uplinks";

#[derive(Default)]
pub struct Ruleset {
    pub sets: BTreeMap<String, Set>,
    pub chains: BTreeMap<&'static str, Vec<Rule>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum SetType {
    Links,
    Addresses(IpVersion),
    Ranges(IpVersion),
}

pub struct Set {
    pub kind: SetType,
    pub elements: BTreeSet<Element>,
}

/// A set element: its key and, for a range that ends below the highest address, the first key past
/// it.
pub type Element = (Vec<u8>, Option<Vec<u8>>);

pub fn pods_set(family: IpVersion) -> String {
    name("pods", family)
}

fn name(stem: &str, family: IpVersion) -> String {
    format!("{stem}_v{}", if family.ipv6 { 6 } else { 4 })
}

pub fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

impl Ruleset {
    pub fn of(policy: &Policy) -> Self {
        let mut this = Self::default();
        let links = policy.uplinks.iter().map(|link| (link.to_ne_bytes().into(), None));
        this.sets.insert(UPLINKS.into(), Set { kind: SetType::Links, elements: links.collect() });
        this.chains.extend(DROPS.map(|reason| (reason.label(), Vec::new())));

        for family in IpVersion::BOTH {
            let internal = this.add_ranges(name("internal", family), family, &policy.internal);
            this.add("scope", &[family.destination(), is_in(&internal), accept()]);
        }
        this.add("scope", &[set_priority(CHECKED_PRIORITY)]);
        this.add("leaving", &[jump("scope")]);
        this.add("leaving", &[is_a_reply(), accept()]);
        let unhooked = jump(DropReason::UnhookedLink.label());
        this.add("leaving", &[meta(MetaKey::Oif), is_not_in(UPLINKS), unhooked]);
        IpVersion::BOTH.into_iter().for_each(|family| this.add_pods(policy, family));
        this
    }

    fn add_pods(&mut self, policy: &Policy, family: IpVersion) {
        let pods = pods_set(family);
        self.addresses(&pods, family);
        let from_a_pod = || [family.source(), is_in(&pods)].concat();
        self.add("exempt", &[from_a_pod(), jump("scope")]);
        self.add("exempt", &[from_a_pod(), family.keep_source()]);
        self.add("outbound", &[from_a_pod(), jump("leaving")]);
        let masqueraded = jump(DropReason::Masqueraded.label());
        let is_translated = [family.source(), family.reply_destination(), is_not_in(&pods)];
        self.add("leaving", &[is_translated.concat(), masqueraded]);
        // A transparent proxy would call the destination from the node's own address.
        for chain in ["scope", DropReason::Proxied.label()] {
            self.add("inbound", &[from_a_pod(), is_for_another_host(), jump(chain)]);
        }

        for (pod, listed) in policy.pods.iter().filter(|(ip, _)| ip.is_ipv6() == family.ipv6) {
            let key = octets(*pod);
            for reason in DROPS {
                self.add(reason.label(), &[family.source(), equals(&key), count_and_drop()]);
            }
            self.addresses(&pods, family).insert((key.clone(), None));
            if let Some(listed) = listed {
                self.add_scope(listed, family).insert((key, None));
            }
        }
    }

    /// Returns the set of the pods that have these destinations. The sets are named by a hash of
    /// the destinations, so a change to other pods does not rewrite them.
    fn add_scope(&mut self, listed: &Addresses, family: IpVersion) -> &mut BTreeSet<Element> {
        let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(listed);
        let pods = name(&format!("pods_{digest:016x}"), family);
        if !self.sets.contains_key(&pods) {
            let to = name(&format!("destinations_{digest:016x}"), family);
            let to = [family.destination(), is_not_in(&self.add_ranges(to, family, listed))];
            self.add("scope", &[family.source(), is_in(&pods), to.concat(), accept()]);
        }
        self.addresses(&pods, family)
    }

    fn add(&mut self, chain: &'static str, parts: &[Rule]) {
        self.chains.entry(chain).or_default().push(parts.concat());
    }

    fn addresses(&mut self, set: &str, family: IpVersion) -> &mut BTreeSet<Element> {
        let empty = Set { kind: SetType::Addresses(family), elements: BTreeSet::new() };
        &mut self.sets.entry(set.into()).or_insert(empty).elements
    }

    fn add_ranges(&mut self, set: String, family: IpVersion, addresses: &Addresses) -> String {
        let size = family.address_bytes();
        let highest = u128::MAX >> (128 - 8 * size);
        let key = |number: u128| number.to_be_bytes()[16 - size..].to_vec();
        let elements = addresses.ranges(family.ipv6).map(|range| {
            (key(*range.start()), (*range.end() < highest).then(|| key(range.end() + 1)))
        });
        let elements = elements.collect();
        self.sets.insert(set.clone(), Set { kind: SetType::Ranges(family), elements });
        set
    }
}
