//! Programs for benchmarks and tests. The agent does not load them.

#![no_std]
#![no_main]

mod runtime;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{__sk_buff, TC_ACT_OK, TC_ACT_SHOT, TC_ACT_UNSPEC, xdp_action};
use aya_ebpf::helpers::generated::{bpf_redirect, bpf_xdp_load_bytes};
use aya_ebpf::macros::{classifier, map, xdp};
use aya_ebpf::maps::{Array, HashMap, PerCpuArray};
use aya_ebpf::programs::{TcContext, XdpContext};

const TCP: u8 = 6;
const UDP: u8 = 17;
const WORDS: usize = 7;
/// A frame's first bytes, as far as the source port of an IPv6 packet.
type Start = [u64; WORDS];

/// The switch's ports, by the MAC behind each.
#[map]
static PORTS: HashMap<[u8; 6], u32> = HashMap::with_max_entries(16, 0);
/// The start of the frames to count, and then a mask of the bits that matter.
#[map]
static EXPECTED: Array<[Start; 2]> = Array::with_max_entries(1, 0);
#[map]
static ARRIVED: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
fn counts(start: &Start) -> bool {
    let Some([expected, mask]) = EXPECTED.get(0) else { return false };
    let difference = (0..WORDS).fold(0, |bits, i| bits | (start[i] ^ expected[i]) & mask[i]);
    let arrived = ARRIVED.get_ptr_mut(0).filter(|_| difference == 0);
    // SAFETY: the value is this CPU's own.
    arrived.map(|arrived| unsafe { *arrived += 1 }).is_some()
}

/// A redirected frame reaches a veth's peer as it would from a NIC, with no socket buffer yet.
#[xdp]
fn switch(ctx: XdpContext) -> u32 {
    let mut start = Start::default();
    let (to, size) = (start.as_mut_ptr().cast(), size_of::<Start>() as u32);
    // SAFETY: `start` has that size.
    let load = |size| unsafe { bpf_xdp_load_bytes(ctx.ctx, 0, to, size) } == 0;
    // IPv4's shortest TCP segment lacks the last word.
    if !load(size) && !load(size - 8) {
        return xdp_action::XDP_PASS;
    }
    let [mac @ .., _, _] = start[0].to_ne_bytes();
    // SAFETY: nothing changes the map meanwhile.
    match unsafe { PORTS.get(&mac) } {
        // SAFETY: takes only numbers.
        Some(port) => unsafe { bpf_redirect(*port, 0) as u32 },
        None if counts(&start) => xdp_action::XDP_DROP,
        None => xdp_action::XDP_PASS,
    }
}

/// Counts and drops the expected frames, just before they would enter a node's stack.
#[classifier]
fn sink(ctx: TcContext) -> i32 {
    if ctx.load(0).is_ok_and(|start| counts(&start)) { TC_ACT_SHOT } else { TC_ACT_UNSPEC }
}

/// Stands in for a pod's application, so that only the network's work is measured.
#[classifier]
fn reflect(ctx: TcContext) -> i32 {
    let (protocol, transport, swapped) = match (ctx.load::<[u8; 2]>(12), ctx.load::<[u8; 4]>(20)) {
        (Ok([0x08, 0x00]), Ok([.., protocol @ (TCP | UDP)])) => (protocol, 34, swap::<4>(&ctx, 26)),
        (Ok([0x86, 0xdd]), Ok([protocol @ (TCP | UDP), ..])) => {
            (protocol, 54, swap::<16>(&ctx, 22))
        }
        _ => return TC_ACT_UNSPEC,
    };
    let reflected = swapped.and(swap::<2>(&ctx, transport)).and(swap::<6>(&ctx, 0));
    if reflected.is_none() || (protocol == TCP && acknowledge(&ctx, transport).is_none()) {
        return TC_ACT_SHOT;
    }
    // SAFETY: the context is the program's own.
    unsafe { bpf_redirect((*ctx.as_ptr().cast::<__sk_buff>()).ifindex, 0) as i32 }
}

/// Swaps two adjacent fields, which changes no checksum.
#[inline(always)]
fn swap<const N: usize>(ctx: &TcContext, at: usize) -> Option<()> {
    let [first, second]: [[u8; N]; 2] = ctx.load(at).ok()?;
    ctx.store(at, &[second, first], 0).ok()
}

/// Sends a segment back as its answer. Both ends then number their bytes alike.
#[inline(always)]
fn acknowledge(ctx: &TcContext, tcp: usize) -> Option<()> {
    const FIN_OR_SYN: u32 = u32::from_ne_bytes([0, 0x03, 0, 0]);
    const ACK: u32 = u32::from_ne_bytes([0, 0x10, 0, 0]);
    let [sequence, acknowledged, flags]: [u32; 3] = ctx.load(tcp + 4).ok()?;
    let payload = ctx.len() - tcp as u32 - 20;
    let next = (u32::from_be(sequence) + payload + u32::from(flags & FIN_OR_SYN != 0)).to_be();
    ctx.store(tcp + 8, &[next, flags | ACK], 0).ok()?;
    ctx.l4_csum_replace(tcp + 16, acknowledged.into(), next.into(), 4).ok()?;
    ctx.l4_csum_replace(tcp + 16, flags.into(), (flags | ACK).into(), 4).ok()
}

/// Stands in for another product's XDP program.
#[xdp]
fn pass(_: XdpContext) -> u32 {
    xdp_action::XDP_PASS
}

/// Stands in for a CNI's program, which ends the chain and so erases `tc_index`.
#[classifier]
fn accept(_: TcContext) -> i32 {
    TC_ACT_OK
}
