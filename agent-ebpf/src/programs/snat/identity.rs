//! Whether a packet must leave as its pod's identity.
//!
//! The decision rests on the packet's source address and on the link that it came in on, which no
//! CNI erases. Our nftables rules keep masquerade from changing that source.

use lodestone_ebpf::{CHECKED_PRIORITY, Ip, LocalPod, PodLink};

use crate::maps::{POD_LINKS, destination, get, is_internal, this_node, uplink};
use crate::packet::{Mark, Skb};

/// What an identity says about a destination.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// A pod, a Service or a node.
    Internal,
    /// Outside, and left to the CNI by the identity's own lists.
    Excluded,
    Applies,
}

#[inline(always)]
pub fn any_on_this_node() -> bool {
    this_node().is_some_and(|this| this.has_identities != 0)
}

#[inline(never)]
pub fn scope(link: u32, pod: &PodLink, dst: &Ip) -> Scope {
    if is_internal(dst) {
        return Scope::Internal;
    }
    let listed =
        if pod.has_destinations != 0 { destination(pod.destinations(link), dst) } else { None };
    match listed.map_or(pod.applies_by_default != 0, |applies| applies != 0) {
        true => Scope::Applies,
        false => Scope::Excluded,
    }
}

#[inline(never)]
pub fn excludes(pod: &LocalPod, dst: &Ip) -> bool {
    get(&POD_LINKS, &pod.link).is_some_and(|link| scope(pod.link, link, dst) == Scope::Excluded)
}

/// Whether an identity applies to a packet at the uplink. `pod` is set if the packet's source is the
/// address of a pod with an identity.
#[inline(never)]
pub fn applies(skb: Skb, pod: Option<&LocalPod>, mark: Mark, dst: &Ip) -> bool {
    let is_checked = skb.priority() == CHECKED_PRIORITY;
    if is_checked {
        skb.set_priority(0);
    }
    let link = match pod {
        Some(pod) => pod.link,
        // Another source is right on a reply that kube-proxy has translated, and on an overlay's
        // outer header, which is the node's own. Otherwise it has been masqueraded.
        None if is_checked || skb.came_from() == 0 => return false,
        None => skb.came_from(),
    };
    match get(&POD_LINKS, &link) {
        Some(pod) => scope(link, pod, dst) == Scope::Applies,
        // Behind a bridge, only the mark tells which pod a masqueraded packet is from.
        None => pod.is_none() && mark == Mark::FromIdentity && !is_internal(dst),
    }
}

/// Whether a packet with the pod's source has come from that pod.
#[inline(never)]
pub fn is_authentic(skb: Skb, pod: &LocalPod, mark: Mark) -> bool {
    match skb.came_from() {
        // A transparent proxy on the node sends with its client's source.
        0 => true,
        link if link == pod.link => true,
        // Our program on each pod's link has checked the source.
        link if pod.is_in_open_vswitch() => uplink(link).is_none(),
        // A bridge may have a port that the agent has yet to hook, and only ours set the mark.
        link if link == pod.routed_on => {
            let may_erase_it = |link: &PodLink| link.has_other_programs != 0;
            mark == Mark::FromIdentity || get(&POD_LINKS, &pod.link).is_some_and(may_erase_it)
        }
        _ => false,
    }
}
