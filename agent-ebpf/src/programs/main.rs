//! The datapath: one body of logic behind a few entry points.
//!
//! ```text
//! uplink  xdp_ingress, tc_ingress ─ ingress ─┬─ neighbour, probe   ARP, NDP and liveness
//!         tc_egress ─────────────── egress ──┼─ serve ─ local, whole, nat   steer, or deliver
//!                                            └─ reply, identity, nat   leave as a public address
//! pod     tc_from_pod, tc_to_pod ── pod ─────── nat                check sources, and translate for a VPC
//! both    shortcut                                                 past the stack, with fastPath
//! ```

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

#[macro_use]
mod global;

mod affinity;
mod bfd;
mod checksum;
mod connection;
mod count;
mod deliver;
mod depart;
mod direct;
mod egress;
mod errand;
mod flows;
mod frame;
mod identity;
mod ingress;
mod local;
mod maps;
mod nat;
mod neighbour;
mod packet;
mod parse;
mod pod;
mod ports;
mod probe;
mod reply;
mod rewrite;
mod route;
mod search;
mod serve;
mod shortcut;
mod tunnel;
mod whole;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{BPF_F_INGRESS, TC_ACT_OK, TC_ACT_SHOT, TC_ACT_UNSPEC, xdp_action};
use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use lodestone_ebpf::DropReason;

use frame::{Frame, Mark, Skb, XdpFrame};
use packet::{Packet, Verdict};

#[xdp(frags)]
fn xdp_ingress(ctx: XdpContext) -> u32 {
    let frame = XdpFrame::new(&ctx);
    let Some(packet) = Packet::in_hand(false) else { return xdp_action::XDP_PASS };
    match ingress::handle(frame, packet) {
        // `XdpFrame::reaches` allows no other link.
        Verdict::Send | Verdict::Back => xdp_action::XDP_TX,
        Verdict::Drop(reason) if !is_handed_over(&ctx, frame, packet, reason) => {
            xdp_action::XDP_DROP
        }
        _ => xdp_action::XDP_PASS,
    }
}

// As a call of its own it would take 32 more bytes of stack.
#[classifier]
#[inline(always)]
fn tc_ingress(ctx: TcContext) -> i32 {
    let skb = Skb::new(&ctx);
    if skb.is_tagged() {
        return TC_ACT_UNSPEC;
    }
    let Some(packet) = Packet::in_hand(false) else { return TC_ACT_UNSPEC };
    let has_shortcuts = shortcut::are_in_use();
    // XDP may have delivered it already.
    if has_shortcuts && let Some(link) = shortcut::inward(skb, packet) {
        return skb.redirect(link, 0);
    }
    let verdict = ingress::handle(skb, packet.cleared(false));
    if has_shortcuts
        && verdict == Verdict::Pass
        && packet.counters != u32::MAX
        && let Some(link) = shortcut::inward(skb, packet.cleared(false))
    {
        return skb.redirect(link, 0);
    }
    if verdict == Verdict::Pass
        && pod::any_gateway_needs_the_stack()
        && pod::needs_the_stack(skb, packet)
    {
        // This ends the link's chain of programs.
        return TC_ACT_OK;
    }
    carry_out(&ctx, packet, verdict)
}

#[classifier]
fn tc_egress(ctx: TcContext) -> i32 {
    let skb = Skb::new(&ctx);
    let mark = skb.take_mark();
    if skb.is_tagged() || mark == Mark::Finished {
        return TC_ACT_UNSPEC;
    }
    let Some(packet) = Packet::in_hand(true) else { return TC_ACT_UNSPEC };
    let verdict = egress::handle(skb, packet, mark);
    carry_out(&ctx, packet, verdict)
}

#[inline(always)]
fn carry_out(ctx: &TcContext, packet: &Packet, verdict: Verdict) -> i32 {
    let (skb, on_egress) = (Skb::new(ctx), packet.from_inside);
    let out_link = match verdict {
        Verdict::Pass | Verdict::Steer | Verdict::Deliver => return TC_ACT_UNSPEC,
        Verdict::Send if on_egress && packet.out_link == skb.link() => return TC_ACT_UNSPEC,
        Verdict::Send | Verdict::SendByGateway => packet.out_link,
        Verdict::Back if !on_egress => skb.link(),
        Verdict::Drop(reason) if !is_handed_over(ctx, skb, packet, reason) => return TC_ACT_SHOT,
        Verdict::Back | Verdict::Drop(_) => return skb.redirect(skb.link(), BPF_F_INGRESS),
        Verdict::Enter => return skb.redirect(packet.out_link, BPF_F_INGRESS),
    };
    skb.set_mark(Mark::Finished);
    if verdict == Verdict::SendByGateway {
        skb.redirect_by(out_link, &packet.tuple.dst)
    } else {
        skb.redirect(out_link, 0)
    }
}

/// Counts a packet that cannot be served, and gives it to the agent if that can do something.
#[inline(always)]
fn is_handed_over<F: Frame>(
    ctx: &impl EbpfContext,
    frame: F,
    packet: &Packet,
    reason: DropReason,
) -> bool {
    let handed_over = errand::hand_over(frame.cold(), packet, reason);
    if !(handed_over && reason.is_recoverable()) {
        count::dropped(ctx, packet, reason);
    }
    handed_over
}

#[classifier]
fn tc_from_pod(ctx: TcContext) -> i32 {
    on_pod_link(&ctx, pod::sent)
}

/// Only gateways' links have this, unless a class has `fastPath`.
#[classifier]
fn tc_to_pod(ctx: TcContext) -> i32 {
    if Skb::new(&ctx).take_mark() == Mark::Finished {
        return TC_ACT_UNSPEC;
    }
    on_pod_link(&ctx, pod::received)
}

#[inline(always)]
fn on_pod_link(ctx: &TcContext, handle: impl Fn(Skb, &mut Packet) -> Verdict) -> i32 {
    let Some(packet) = Packet::in_hand(true) else { return TC_ACT_UNSPEC };
    let skb = Skb::new(ctx);
    match handle(skb, packet) {
        Verdict::Send => skb.redirect(packet.out_link, 0),
        Verdict::Drop(reason) => {
            count::dropped(ctx, packet, reason);
            TC_ACT_SHOT
        }
        _ => TC_ACT_UNSPEC,
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
