//! Turns a [`Verdict`] into a program's return value.
//!
//! In TC, a packet passes with `TC_ACT_UNSPEC`, so that the link's next program sees it.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{BPF_F_INGRESS, TC_ACT_SHOT, TC_ACT_UNSPEC, xdp_action};
use aya_ebpf::programs::{TcContext, XdpContext};
use lodestone_ebpf::DropReason;

use crate::packet::{Frame, Mark, Packet, Skb, Verdict, XdpFrame};
use crate::report::{count, punt};

#[inline(always)]
pub fn in_xdp(ctx: &XdpContext, packet: &Packet, verdict: Verdict) -> u32 {
    match verdict {
        // `XdpFrame::reaches` allows no other link than the program's own.
        Verdict::Send | Verdict::Reflect => xdp_action::XDP_TX,
        Verdict::Consume => xdp_action::XDP_DROP,
        Verdict::Drop(reason) if !punt_or_count(ctx, XdpFrame::new(ctx), packet, reason) => {
            xdp_action::XDP_DROP
        }
        _ => xdp_action::XDP_PASS,
    }
}

#[inline(always)]
pub fn on_uplink(ctx: &TcContext, packet: &Packet, verdict: Verdict) -> i32 {
    let (skb, on_egress) = (Skb::new(ctx), packet.from_inside);
    let link = match verdict {
        Verdict::Pass => return TC_ACT_UNSPEC,
        Verdict::Consume => return TC_ACT_SHOT,
        Verdict::Send if on_egress && packet.target_link == skb.link() => return TC_ACT_UNSPEC,
        Verdict::Send | Verdict::SendByGateway => packet.target_link,
        Verdict::Reflect if !on_egress => skb.link(),
        Verdict::Drop(reason) if !punt_or_count(ctx, skb, packet, reason) => return TC_ACT_SHOT,
        Verdict::Reflect | Verdict::Drop(_) => return skb.redirect(skb.link(), BPF_F_INGRESS),
        Verdict::Enter => return skb.redirect(packet.target_link, BPF_F_INGRESS),
    };
    skb.set_mark(Mark::Finished);
    if verdict == Verdict::SendByGateway {
        skb.redirect_by(link, &packet.gateway)
    } else {
        skb.redirect(link, 0)
    }
}

#[inline(always)]
pub fn on_pod_link(ctx: &TcContext, packet: &Packet, verdict: Verdict) -> i32 {
    match verdict {
        Verdict::Send => Skb::new(ctx).redirect(packet.target_link, 0),
        Verdict::Drop(reason) => {
            count::dropped(ctx, packet, reason);
            TC_ACT_SHOT
        }
        _ => TC_ACT_UNSPEC,
    }
}

/// Returns whether the packet is punted to the agent. It is counted as dropped unless the agent may
/// yet get it through.
#[inline(always)]
fn punt_or_count<F: Frame>(
    ctx: &impl EbpfContext,
    frame: F,
    packet: &Packet,
    reason: DropReason,
) -> bool {
    let is_punted = punt::prepare(frame.cold(), packet, reason);
    if !(is_punted && reason.is_recoverable()) {
        count::dropped(ctx, packet, reason);
    }
    is_punted
}
