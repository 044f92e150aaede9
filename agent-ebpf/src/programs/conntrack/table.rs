//! Finding, moving and removing the entries of the flow tables.

use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use aya_ebpf::bindings::{BPF_EXIST, BPF_NOEXIST};
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use lodestone_ebpf::{Flow, FlowState, Protocol, Tuple};

use super::shares::{count_established, has_room};
use crate::kernel::now;
use crate::maps::{FLOWS, LISTED, OVERFLOW_FLOWS, UNCONFIRMED_FLOWS, borrow_mut, copy_out, get};
use crate::packet::Packet;

pub const OWN_COPY: u32 = 0;
const REVERSE_COPY: u32 = 1;

/// Room for copies of evictable entries, whose own memory may go to another flow at any moment.
#[map]
static COPIES: PerCpuArray<Copied> = PerCpuArray::with_max_entries(2, 0);

/// The flow is first, as LLVM would add its offset before it checks the pointer for null.
#[repr(C)]
struct Copied {
    flow: Flow,
    key: Tuple,
}

/// An entry that [`find`] has returned. An established one is the table's own. Any other is a copy,
/// whose changes need [`save`].
#[repr(transparent)]
pub struct FlowEntry(NonNull<Flow>);

impl Deref for FlowEntry {
    type Target = Flow;

    #[inline(always)]
    fn deref(&self) -> &Flow {
        // SAFETY: by the contract of `find`, nothing else refers to the entry.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for FlowEntry {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Flow {
        // SAFETY: by the contract of `find`, nothing else refers to the entry.
        unsafe { self.0.as_mut() }
    }
}

impl FlowEntry {
    #[inline(always)]
    pub(super) fn is_a_copy(&self) -> bool {
        COPIES.get_ptr_mut(OWN_COPY).is_some_and(|copy| copy.cast() == self.0.as_ptr())
    }
}

/// # Safety
/// The next look-up may overwrite the result. So the result must not be used after another call of
/// this function, [`open`](super::open), [`note_chained`](super::note_chained) or [`make_way_for`].
#[inline(always)]
pub unsafe fn find(key: &Tuple) -> Option<FlowEntry> {
    // SAFETY: the caller vouches that no earlier result is in use.
    let flow =
        unsafe { borrow_mut(FLOWS.get_ptr_mut(key)).or_else(|| find_evictable(key, OWN_COPY)) };
    flow.map(|flow| FlowEntry(flow.into()))
}

/// The reverse entry of the one under `key`. `reverse_key` is that one's `to`, reversed.
///
/// # Safety
/// The result must not be used after a call of any function of this module that looks up an entry.
#[inline(always)]
pub unsafe fn find_reverse<'a>(key: &Tuple, reverse_key: &Tuple) -> Option<&'a mut Flow> {
    // SAFETY: the caller vouches that no earlier result is in use. The caller's own entry is another:
    // a translation changes an address, so no entry is its own reverse.
    let found = unsafe {
        borrow_mut(FLOWS.get_ptr_mut(reverse_key))
            .or_else(|| find_evictable(reverse_key, REVERSE_COPY))
    };
    found.filter(|reverse| reverse.to.is_reverse_of(key))
}

/// # Safety
/// No earlier copy in `slot` may be in use.
#[inline(always)]
pub unsafe fn find_evictable<'a>(key: &Tuple, slot: u32) -> Option<&'a mut Flow> {
    let copy = COPIES.get_ptr_mut(slot)?;
    // SAFETY: the slot is this CPU's own, and the caller vouches that it is free.
    unsafe {
        (*copy).key = *key;
        (copy_evictable(slot) != 0).then(|| &mut (*copy).flow)
    }
}

/// Fills `slot` from its key. It is exported, so that the verifier checks it once.
///
/// # Safety
/// No earlier copy in `slot` may be in use.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn copy_evictable(slot: u32) -> u32 {
    let fill = |Copied { key, flow }: &mut _| {
        copy_out(&UNCONFIRMED_FLOWS, key, flow) || copy_out(&OVERFLOW_FLOWS, key, flow)
    };
    // SAFETY: the caller vouches for it.
    unsafe { borrow_mut(COPIES.get_ptr_mut(slot)) }.is_some_and(fill).into()
}

/// What [`find`] has just returned, for a function that can be passed only numbers.
///
/// # Safety
/// That [`FlowEntry`] must no longer be in use.
#[inline(always)]
pub unsafe fn find_again<'a>(key: &Tuple, is_a_copy: bool) -> Option<&'a mut Flow> {
    // SAFETY: the caller vouches for it.
    unsafe {
        match is_a_copy {
            true => borrow_mut(COPIES.get_ptr_mut(OWN_COPY)).map(|copy| &mut copy.flow),
            false => borrow_mut(FLOWS.get_ptr_mut(key)),
        }
    }
}

/// Writes back the changes to a flow that [`find`] has copied, unless it has been evicted since.
#[inline(always)]
pub fn save(key: &Tuple, flow: &Flow) {
    if flow.state != FlowState::ESTABLISHED {
        store_evictable(key, flow, BPF_EXIST);
    }
}

#[inline(always)]
pub fn store_evictable(key: &Tuple, flow: &Flow, flags: u32) -> bool {
    let table = if flow.is_overflow == 0 { &UNCONFIRMED_FLOWS } else { &OVERFLOW_FLOWS };
    table.insert(key, flow, flags.into()).is_ok()
}

/// Whether a packet in the original direction belongs to `flow`. If not, the flow is forgotten.
#[inline(always)]
pub fn continues(packet: &Packet, flow: &Flow, is_current: bool) -> bool {
    let reopens = packet.tcp.opens() && flow.state != FlowState::ESTABLISHED;
    let continues = is_current && !reopens && is_alive(&packet.tuple, flow);
    if !continues {
        forget(&packet.tuple, flow);
    }
    continues
}

/// Whether both directions are there, and either has been used lately.
#[inline(always)]
pub fn is_alive(key: &Tuple, flow: &Flow) -> bool {
    (flow.state == FlowState::ESTABLISHED && !flow.is_idle(flow.seen, now()))
        || is_in_use(key, flow, Evict::Idle)
}

/// Which flows give up their reply key to a new one.
#[derive(Clone, Copy, PartialEq)]
pub enum Evict {
    Idle,
    /// See [`Flow::is_spare`].
    Spare,
    Any,
}

#[inline(never)]
fn is_in_use(key: &Tuple, flow: &Flow, evict: Evict) -> bool {
    // SAFETY: no other look-up follows.
    let Some(reverse) = (unsafe { find_reverse(key, &flow.to.reversed()) }) else { return false };
    let (original, reply) =
        if flow.role.is_original() { (flow, &*reverse) } else { (&*reverse, flow) };
    let seen = flow.seen.max(reverse.seen);
    match evict {
        Evict::Idle => !original.is_idle(seen, now()),
        Evict::Spare => !original.is_spare(reply, seen, now()),
        Evict::Any => false,
    }
}

/// Whether the flow's pod is still an endpoint. It costs a look-up only after a change.
#[inline(always)]
pub fn is_listed(flow: &mut Flow, local_set: u32, listing: &Tuple) -> bool {
    if flow.checked != local_set {
        if get(&LISTED, listing).is_none() {
            return false;
        }
        flow.checked = local_set;
    }
    true
}

/// Stores `reply` under `key`, unless another flow needs that key.
#[inline(never)]
pub fn insert_reply(key: &Tuple, reply: &Flow, evict: Evict) -> bool {
    // SAFETY: only `open` leads here, so no earlier result is in use.
    if let Some(other) = unsafe { find(key) } {
        let is_same_flow = other.to.dst.is(&reply.to.dst)
            && other.to.src.is(&reply.to.src)
            && (other.to.src_port, other.to.dst_port) == (reply.to.src_port, reply.to.dst_port);
        if !is_same_flow && is_in_use(key, &other, evict) {
            return false;
        }
        // The other flow's original entry loses its reverse, and so is dead too.
        remove(key, &other);
    }
    store_evictable(key, reply, BPF_NOEXIST)
}

/// Moves both directions to `FLOWS`, and returns whether there was room. They must be copies, and
/// are left in the state that they are to have.
#[inline(always)]
pub fn establish(key: &Tuple, original: &mut Flow, reply_key: &Tuple, reply: &mut Flow) -> bool {
    (original.state, reply.state) = (FlowState::ESTABLISHED, FlowState::ESTABLISHED);
    if has_room(original.counters) && FLOWS.insert(reply_key, reply, 0).is_ok() {
        if FLOWS.insert(key, original, 0).is_ok() {
            count_established(original, 1);
            return true;
        }
        let _ = FLOWS.remove(reply_key);
    }
    (original.state, reply.state) = (FlowState::EVICTABLE, FlowState::EVICTABLE);
    false
}

/// Moves one entry back to an evictable table, after which changes to `flow` are lost.
#[inline(never)]
pub fn close(key: &Tuple, flow: &mut Flow) {
    let was_established = flow.state == FlowState::ESTABLISHED;
    (flow.state, flow.seen) = (FlowState::CLOSED, now());
    // If either fails the entry stays, and the agent expires it.
    if store_evictable(key, flow, 0) && was_established {
        count_established(flow, -1);
        let _ = FLOWS.remove(key);
    }
}

/// Removes `flow`, which is stored under `key`, and its reverse entry.
#[inline(never)]
pub fn forget(key: &Tuple, flow: &Flow) {
    let reverse_key = flow.to.reversed();
    // SAFETY: no other look-up follows.
    if let Some(reverse) = unsafe { find_reverse(key, &reverse_key) } {
        remove(&reverse_key, reverse);
    }
    remove(key, flow);
}

#[inline(never)]
fn remove(key: &Tuple, flow: &Flow) {
    if flow.state == FlowState::ESTABLISHED {
        count_established(flow, -1);
    }
    // The entry may be in any table, or in two while it moves.
    let _ = UNCONFIRMED_FLOWS.remove(key);
    let _ = OVERFLOW_FLOWS.remove(key);
    let _ = FLOWS.remove(key);
}

/// Forgets the flow that would claim the replies to `direct`, unless it is an open connection.
#[inline(always)]
pub fn make_way_for(direct: &Tuple) {
    let key = direct.reversed();
    // SAFETY: no caller holds an earlier result, by the contract of `find`.
    if let Some(flow) = unsafe { find(&key) }.filter(|flow| flow.role.is_reply())
        && !(flow.state == FlowState::ESTABLISHED && key.protocol == Protocol::TCP)
    {
        forget(&key, &flow);
    }
}
