//! Writes each kind of [`Notification`] to the agent's ring.

use bytemuck::Zeroable;
use lodestone_ebpf::{DropReason, Ip, Notification};

use super::rate_limit::RateLimit;
use crate::maps::NOTIFICATIONS;
use crate::packet::{Frame, Macs, Packet, Verdict};

#[inline(never)]
pub fn unknown_router<F: Frame>(frame: F, packet: &Packet) {
    if RateLimit::UNKNOWN_ROUTER.allows()
        && let Some(macs) = frame.load::<Macs>(0)
    {
        send(&Notification {
            address: packet.tuple.dst,
            from: packet.tuple.src,
            link: frame.link(),
            mac: macs.src,
            kind: Notification::UNKNOWN_ROUTER,
            reason: 0,
        });
    }
}

#[inline(never)]
pub fn port_pressure(address: &Ip) {
    let kind = Notification::PORT_PRESSURE;
    send(&Notification { address: *address, kind, ..Notification::zeroed() });
}

#[inline(never)]
pub fn source_test(link: u32, address: &Ip) {
    if RateLimit::SOURCE_TEST.allows() {
        let kind = Notification::SOURCE_TEST;
        send(&Notification { address: *address, link, kind, ..Notification::zeroed() });
    }
}

/// Drops a packet that cannot be translated to its identity, and says which link it came in on.
#[inline(always)]
pub fn drop_untranslated(link: u32, reason: DropReason) -> Verdict {
    untranslated(link, reason);
    Verdict::Drop(reason)
}

#[inline(never)]
fn untranslated(link: u32, reason: DropReason) {
    if RateLimit::UNTRANSLATED.allows() {
        let (kind, reason) = (Notification::UNTRANSLATED, reason as u32);
        send(&Notification { link, kind, reason, ..Notification::zeroed() });
    }
}

#[inline(always)]
fn send(notification: &Notification) {
    // The ring is full only while no agent reads it. A later packet tells the next agent.
    let _ = NOTIFICATIONS.output::<Notification>(notification, 0);
}
