//! The programs of the lab's `ebpf` pod network. The agent does not load them.
//!
//! They treat packets as Cilium does with eBPF masquerade and host routing. Each ends its hook's
//! chain: none returns `TC_ACT_UNSPEC`, and `TC_ACT_OK` makes the kernel overwrite `tc_index`.

#![no_std]
#![no_main]

/// A copy of the value under a key of a hash map.
macro_rules! copied {
    ($map:ident, $key:expr) => {
        // SAFETY: a map's value stays readable for as long as the program runs.
        $map.get_ptr($key).map(|value| unsafe { *value })
    };
}

mod packet;
mod pod;
#[path = "../runtime.rs"]
mod runtime;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{
    __sk_buff, BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS, TC_ACT_OK, TC_ACT_SHOT,
    bpf_fib_lookup, bpf_redir_neigh, bpf_redir_neigh__bindgen_ty_1,
};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::macros::{classifier, map};
use aya_ebpf::maps::lpm_trie::Key;
use aya_ebpf::maps::{Array, HashMap, LpmTrie, LruHashMap};
use aya_ebpf::programs::TcContext;

use packet::{FiveTuple, ParsedPacket};
use pod::{Address, Pod};

/// How a flow began, which its later packets must match.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
enum Origin {
    Pod,
    /// It came from the uplink straight into the pod.
    Uplink,
    /// It came through netfilter, which may have a translation to undo in the replies.
    Stack,
}

/// The uplink's IPv4 and IPv6 address.
#[map]
static NODE: Array<Address> = Array::with_max_entries(2, 0);
/// The destinations that are not outside: pods, ClusterIPs, nodes, and the link's own scopes.
#[map]
static INSIDE: LpmTrie<Address, u8> = LpmTrie::with_max_entries(256, 0);
#[map]
static PODS: HashMap<Address, Pod> = HashMap::with_max_entries(1024, 0);
/// Each flow is keyed as its pod sends it.
#[map]
static FLOWS: LruHashMap<FiveTuple, Origin> = LruHashMap::with_max_entries(65536, 0);
/// The pod behind each masqueraded flow, which is keyed as its replies arrive.
#[map]
static MASQUERADED: LruHashMap<FiveTuple, Address> = LruHashMap::with_max_entries(65536, 0);

#[classifier]
fn from_pod(ctx: TcContext) -> i32 {
    let Some(packet) = ParsedPacket::parse(&ctx) else { return TC_ACT_OK };
    let (flow, stays_inside) = (&packet.flow, is_inside(packet.flow.dst));
    if packet.is_ndp && stays_inside {
        return TC_ACT_OK;
    }
    if copied!(PODS, &flow.src).is_none_or(|pod| pod.link != link(&ctx)) {
        return TC_ACT_SHOT;
    }
    let origin = track(flow, packet.opens, Origin::Pod);
    if stays_inside && origin == Origin::Pod {
        // kube-proxy may send it to an outside endpoint, which only the replies will name.
        track(&flow.to_anywhere(), false, Origin::Pod);
    }
    if stays_inside || origin == Origin::Stack {
        return TC_ACT_OK;
    }
    route(&ctx, &packet).unwrap_or(TC_ACT_OK)
}

/// Sees only what came through the stack.
#[classifier]
fn to_pod(ctx: TcContext) -> i32 {
    if let Some(packet) = ParsedPacket::parse(&ctx) {
        track(&packet.flow.reversed(), packet.opens, Origin::Stack);
    }
    TC_ACT_OK
}

#[classifier]
fn to_uplink(ctx: TcContext) -> i32 {
    let Some(mut packet) = ParsedPacket::parse(&ctx) else { return TC_ACT_OK };
    let pod = packet.flow.src;
    if PODS.get_ptr(&pod).is_none() {
        // The node may be using a port that a pod has finished with.
        let _ = MASQUERADED.remove(&packet.flow.reversed());
        return TC_ACT_OK;
    }
    let is_reply = copied!(FLOWS, &packet.flow).is_some_and(|origin| origin != Origin::Pod);
    if is_reply || !packet.has_ports {
        return TC_ACT_OK;
    }
    let masqueraded = NODE
        .get(packet.is_v6.into())
        .and_then(|node| packet.set_source(&ctx, *node))
        .and_then(|()| MASQUERADED.insert(&packet.flow.reversed(), &pod, 0).ok());
    if masqueraded.is_some() { TC_ACT_OK } else { TC_ACT_SHOT }
}

#[classifier]
fn from_uplink(ctx: TcContext) -> i32 {
    let Some(mut packet) = ParsedPacket::parse(&ctx) else { return TC_ACT_OK };
    if !packet.opens
        && let Some(pod) = copied!(MASQUERADED, &packet.flow)
        && packet.set_destination(&ctx, pod).is_none()
    {
        return TC_ACT_SHOT;
    }
    let Some(pod) = copied!(PODS, &packet.flow.dst) else { return TC_ACT_OK };
    let flow = packet.flow.reversed();
    let answers_a_cluster_ip = !packet.opens
        && FLOWS.get_ptr(&flow).is_none()
        && FLOWS.get_ptr(&flow.to_anywhere()).is_some();
    if is_inside(flow.dst)
        || answers_a_cluster_ip
        || track(&flow, packet.opens, Origin::Uplink) == Origin::Stack
        || packet.spend_a_hop(&ctx).is_none()
    {
        return TC_ACT_OK;
    }
    match ctx.store(0, &pod.macs, 0) {
        // SAFETY: takes only numbers.
        Ok(()) => unsafe { helpers::bpf_redirect_peer(pod.link, 0) as i32 },
        Err(_) => TC_ACT_SHOT,
    }
}

/// The origin of `flow`, which becomes `origin` if the flow is new or opens again.
#[inline(always)]
fn track(flow: &FiveTuple, opens: bool, origin: Origin) -> Origin {
    copied!(FLOWS, flow).filter(|_| !opens).unwrap_or_else(|| {
        let _ = FLOWS.insert(flow, &origin, 0);
        origin
    })
}

/// Sends a packet to the link that its route names. `None` leaves it to the stack, which delivers
/// it to the node or answers with an ICMP error.
#[inline(always)]
fn route(ctx: &TcContext, packet: &ParsedPacket) -> Option<i32> {
    const AF_INET: u8 = 2;
    const AF_INET6: u8 = 10;
    let FiveTuple { src, dst, .. } = packet.flow;
    // SAFETY: the structure is all numbers.
    let mut query: bpf_fib_lookup = unsafe { core::mem::zeroed() };
    query.ifindex = link(ctx);
    if packet.is_v6 {
        query.family = AF_INET6;
        (query.__bindgen_anon_3.ipv6_src, query.__bindgen_anon_4.ipv6_dst) = (src, dst);
    } else {
        query.family = AF_INET;
        (query.__bindgen_anon_3.ipv4_src, query.__bindgen_anon_4.ipv4_dst) = (src[3], dst[3]);
    }
    let size = size_of_val(&query) as i32;
    // SAFETY: the context is the program's own, and `query` has that size.
    let found = unsafe { helpers::bpf_fib_lookup(ctx.as_ptr(), &raw mut query, size, 0) };
    if !matches!(found as u32, BPF_FIB_LKUP_RET_SUCCESS | BPF_FIB_LKUP_RET_NO_NEIGH) {
        return None;
    }
    packet.spend_a_hop(ctx)?;
    // SAFETY: the union's members are all numbers, and an IPv4 gateway is the first of them.
    let gateway = unsafe { query.__bindgen_anon_4.ipv6_dst };
    let mut next_hop = bpf_redir_neigh {
        nh_family: query.family.into(),
        __bindgen_anon_1: bpf_redir_neigh__bindgen_ty_1 { ipv6_nh: gateway },
    };
    let size = size_of_val(&next_hop) as i32;
    // SAFETY: `next_hop` has that size.
    Some(unsafe { helpers::bpf_redirect_neigh(query.ifindex, &raw mut next_hop, size, 0) as i32 })
}

#[inline(always)]
fn is_inside(address: Address) -> bool {
    INSIDE.get(&Key::new(128, address)).is_some()
}

#[inline(always)]
fn link(ctx: &TcContext) -> u32 {
    // SAFETY: the context is the program's own.
    unsafe { (*ctx.as_ptr().cast::<__sk_buff>()).ifindex }
}
