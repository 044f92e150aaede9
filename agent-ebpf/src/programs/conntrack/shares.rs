//! Each address's and each namespace's share of the flow tables, so that no tenant can fill them.

use aya_ebpf::Global;
use lodestone_ebpf::{Flow, Tick, Usage};

use crate::maps::{ESTABLISHED, NAMESPACE_USAGE, NAMESPACES, USAGE, borrow_mut};

/// The size of `FLOWS`, in flows. The agent sets it.
#[unsafe(no_mangle)]
static MAX_FLOWS: Global<u32> = Global::new(0);
/// How many flows an address may open in `UNCONFIRMED_FLOWS` in one tick. The agent sets it.
#[unsafe(no_mangle)]
static ALLOWANCE: Global<u32> = Global::new(0);

/// An address may have this many established flows for each free place that it leaves to the others.
const ADDRESS_RATIO: u32 = 8;
/// The same ratio for all the addresses of a namespace together.
const NAMESPACE_RATIO: u32 = 12;
/// A namespace may open as many flows in a tick as this many addresses.
const NAMESPACE_ALLOWANCES: u32 = 4;

/// The usage of an address, and that of its namespace.
///
/// # Safety
/// No earlier result may be in use.
#[inline(always)]
unsafe fn usages<'a>(counters: u32) -> Option<[&'a mut Usage; 2]> {
    // SAFETY: the caller vouches for it.
    unsafe {
        let of_namespace = borrow_mut(NAMESPACE_USAGE.get_ptr_mut(*NAMESPACES.get(counters)?))?;
        Some([borrow_mut(USAGE.get_ptr_mut(counters))?, of_namespace])
    }
}

/// Counts a new flow, and returns whether it is beyond an allowance.
#[inline(always)]
pub fn overflows(counters: u32, now: Tick) -> bool {
    // SAFETY: no usage is borrowed past the end of a function of this module.
    let Some([address, namespace]) = (unsafe { usages(counters) }) else { return true };
    let allowance = ALLOWANCE.load();
    !(may_open(address, allowance, now)
        && may_open(namespace, NAMESPACE_ALLOWANCES * allowance, now))
}

#[inline(always)]
fn may_open(usage: &mut Usage, allowance: u32, now: Tick) -> bool {
    if usage.tick != now {
        (usage.tick, usage.opened) = (now, 0);
    }
    // Past the allowance nothing is written, so that CPUs under a flood share no cache line.
    let may_open = usage.opened < allowance;
    if may_open {
        usage.opened += 1;
    }
    may_open
}

/// Whether the address may have one more established flow.
#[inline(always)]
pub fn has_room(counters: u32) -> bool {
    let Some(total) = ESTABLISHED.get(0) else { return false };
    let free = MAX_FLOWS.load().saturating_sub(*total);
    // SAFETY: as in `overflows`.
    unsafe { usages(counters) }.is_some_and(|[address, namespace]| {
        address.established < free * ADDRESS_RATIO && namespace.established < free * NAMESPACE_RATIO
    })
}

/// A flow counts once, by its original direction.
#[inline(always)]
pub fn count_established(flow: &Flow, change: i32) {
    if !flow.role.is_original() {
        return;
    }
    // SAFETY: as in `overflows`.
    if let Some([address, namespace]) = unsafe { usages(flow.counters) } {
        address.established = address.established.saturating_add_signed(change);
        namespace.established = namespace.established.saturating_add_signed(change);
    }
    // SAFETY: `has_room` is the only other user, and keeps no reference.
    if let Some(total) = unsafe { borrow_mut(ESTABLISHED.get_ptr_mut(0)) } {
        *total = total.saturating_add_signed(change);
    }
}
