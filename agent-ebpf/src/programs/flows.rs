//! The tables of flows.
//!
//! It opens in `RECENT`, where it can be evicted, or in `SURGE` if its address or namespace is opening very
//! many. Once the caller has shown that it gets the answers, it moves to `FLOWS`, where it cannot.
//! When it closes it moves back, to carry its last packets. A move writes before it removes, so
//! another CPU never misses the flow.

use aya_ebpf::Global;
use aya_ebpf::bindings::{BPF_EXIST, BPF_NOEXIST};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use lodestone_ebpf::{
    Blocks, DropReason, Ending, Flow, FlowRole, FlowState, Protocol, Tick, Tuple, Usage,
};

use crate::maps::{
    ESTABLISHED, FLOWS, LISTED, NAMESPACE_USAGE, NAMESPACES, RECENT, SURGE, USAGE, copy_out, entry,
    get,
};
use crate::packet::{Packet, Ports};
use crate::ports;

#[unsafe(no_mangle)]
static MAX_FLOWS: Global<u32> = Global::new(0);
/// How many flows an address may open in `RECENT` in one tick.
#[unsafe(no_mangle)]
static ALLOWANCE: Global<u32> = Global::new(0);

/// An address may have this many established flows for each that is left for the others.
const GREED: u32 = 8;
/// The same for all the addresses of a namespace.
const NAMESPACE_GREED: u32 = 12;
/// A namespace may open as many flows as so many addresses.
const NAMESPACE_ALLOWANCES: u32 = 4;

const OWN_COPY: u32 = 0;
const TWIN_COPY: u32 = 1;
#[map]
static COPIES: PerCpuArray<Copied> = PerCpuArray::with_max_entries(2, 0);

/// The flow is first, as LLVM would add its offset before it checks the pointer for null.
#[repr(C)]
struct Copied {
    flow: Flow,
    key: Tuple,
}

#[inline(always)]
pub fn nanoseconds() -> u64 {
    // SAFETY: takes no arguments.
    unsafe { helpers::bpf_ktime_get_coarse_ns() }
}

#[inline(always)]
pub fn now() -> Tick {
    Tick::from_nanos(nanoseconds())
}

/// An established flow is the table's own entry. Any other is a copy, which lasts until the next
/// call, and whose changes need [`save`].
#[inline(always)]
pub fn find(key: &Tuple) -> Option<&'static mut Flow> {
    entry(FLOWS.get_ptr_mut(key)).or_else(|| find_evictable(key, OWN_COPY))
}

/// As [`find`], for the other direction of the flow under `key`. `twin_key` is `flow.to`, reversed.
#[inline(always)]
pub fn find_twin(key: &Tuple, twin_key: &Tuple) -> Option<&'static mut Flow> {
    let found = entry(FLOWS.get_ptr_mut(twin_key)).or_else(|| find_evictable(twin_key, TWIN_COPY));
    found.filter(|twin| twin.to.is_reverse_of(key))
}

#[inline(always)]
fn find_evictable(key: &Tuple, slot: u32) -> Option<&'static mut Flow> {
    let copy = entry(COPIES.get_ptr_mut(slot))?;
    copy.key = *key;
    (copy_evictable(slot) != 0).then_some(&mut copy.flow)
}

/// Exported, so that the verifier checks it once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn copy_evictable(slot: u32) -> u32 {
    let fill =
        |Copied { key, flow }: &mut _| copy_out(&RECENT, key, flow) || copy_out(&SURGE, key, flow);
    entry(COPIES.get_ptr_mut(slot)).is_some_and(fill).into()
}

/// Whether `flow`, which is from [`find`], is a copy.
#[inline(always)]
pub fn is_a_copy(flow: &Flow) -> bool {
    COPIES.get(OWN_COPY).is_some_and(|copy| core::ptr::eq(&copy.flow, flow))
}

/// What [`find`] has just returned, for a function that can be passed only numbers.
#[inline(always)]
pub fn found(key: &Tuple, is_a_copy: bool) -> Option<&'static mut Flow> {
    match is_a_copy {
        true => entry(COPIES.get_ptr_mut(OWN_COPY)).map(|copy| &mut copy.flow),
        false => entry(FLOWS.get_ptr_mut(key)),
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
fn store_evictable(key: &Tuple, flow: &Flow, flags: u32) -> bool {
    let table = if flow.is_overflow == 0 { &RECENT } else { &SURGE };
    table.insert(key, flow, flags.into()).is_ok()
}

/// Whether a caller's packet belongs to `flow`. If not, the flow is forgotten.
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
        || is_in_use(key, flow, Claim::Idle)
}

/// Which flows give way to a new one.
#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    Idle,
    /// See [`Flow::is_spare`].
    Spare,
    Any,
}

#[inline(never)]
fn is_in_use(key: &Tuple, flow: &Flow, claim: Claim) -> bool {
    let Some(twin) = find_twin(key, &flow.to.reversed()) else { return false };
    let (caller, called) = if flow.role.is_original() { (flow, &*twin) } else { (&*twin, flow) };
    let seen = flow.seen.max(twin.seen);
    match claim {
        Claim::Idle => !caller.is_idle(seen, now()),
        Claim::Spare => !caller.is_spare(called, seen, now()),
        Claim::Any => false,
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

/// Makes [`Packet::opening`] a flow, and [`Packet::to`] a translation, that change nothing yet.
#[inline(never)]
pub fn begin(packet: &mut Packet, role: FlowRole, checked: u32) {
    let flow = &mut packet.opening;
    (flow.seen, flow.checked, flow.expected, flow.via_link) = (now(), checked, 0, 0);
    (flow.ending, flow.fin) = (Ending::NONE, 0);
    (flow.role, flow.state, flow.counters) = (role, FlowState::OPENING, packet.counters);
    flow.is_overflow = is_surging(packet.counters, flow.seen).into();
    flow.to = packet.tuple.reversed();
    packet.to = packet.tuple;
}

/// That of an address, and that of its namespace.
#[inline(always)]
fn usages(counters: u32) -> Option<[&'static mut Usage; 2]> {
    let of_namespace = entry(NAMESPACE_USAGE.get_ptr_mut(*NAMESPACES.get(counters)?))?;
    Some([entry(USAGE.get_ptr_mut(counters))?, of_namespace])
}

#[inline(always)]
fn is_surging(counters: u32, now: Tick) -> bool {
    let Some([address, namespace]) = usages(counters) else { return true };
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

/// Records both directions. [`Packet::opening`] comes with the answer's role. If the answers
/// would look like another flow's, [`Packet::to`] gets another source port.
#[inline(always)]
pub fn open(packet: &mut Packet, blocks: Option<&mut Blocks>) -> Result<(), DropReason> {
    // For now it is the answer's key.
    reverse(&mut packet.to);
    let (answer_key, flow) = (&mut packet.to, &mut packet.opening);
    // With no port to change, the latest caller wins.
    let can_change = matches!(packet.ports, Ports::Pair | Ports::EchoRequest);
    let is_claimed = claim(answer_key, flow, if can_change { Claim::Idle } else { Claim::Any })
        || (can_change && ports::claim_another(answer_key, flow, blocks));
    if !is_claimed {
        return Err(DropReason::NoFreePort);
    }
    reverse(answer_key);
    flow.to = packet.to;
    flow.role =
        if flow.role == FlowRole::OUTBOUND_REPLY { FlowRole::OUTBOUND } else { FlowRole::REQUEST };
    // A note that we asked for this flow may be in the other table, and would hide it.
    let _ = if flow.is_overflow == 0 { &SURGE } else { &RECENT }.remove(&packet.tuple);
    if store_evictable(&packet.tuple, flow, 0) { Ok(()) } else { Err(DropReason::NoMemory) }
}

#[inline(never)]
fn reverse(tuple: &mut Tuple) {
    *tuple = tuple.reversed();
}

/// Stores `answer` under `key`, unless another flow needs that key.
#[inline(never)]
pub fn claim(key: &Tuple, answer: &Flow, claim: Claim) -> bool {
    if let Some(other) = find(key) {
        let is_same_caller = other.to.dst.is(&answer.to.dst)
            && other.to.src.is(&answer.to.src)
            && (other.to.src_port, other.to.dst_port) == (answer.to.src_port, answer.to.dst_port);
        if !is_same_caller && is_in_use(key, other, claim) {
            return false;
        }
        // Its twin no longer agrees, and so is dead too.
        remove(key, other);
    }
    store_evictable(key, answer, BPF_NOEXIST)
}

#[inline(never)]
pub fn note_asked(packet: &mut Packet) {
    let noted =
        find_evictable(&packet.tuple, OWN_COPY).filter(|flow| flow.role == FlowRole::CHAINED);
    if let Some(flow) = noted {
        if core::mem::replace(&mut flow.seen, now()) != flow.seen {
            save(&packet.tuple, flow);
        }
    } else {
        begin(packet, FlowRole::CHAINED, 0);
        // Without the entry, the packet is only searched for once more.
        store_evictable(&packet.tuple, &packet.opening, 0);
    }
}

/// Moves both directions to `FLOWS`, and returns whether there was room. They must be copies, and
/// are left in the state that they are to have.
#[inline(always)]
pub fn establish(key: &Tuple, call: &mut Flow, answer_key: &Tuple, answer: &mut Flow) -> bool {
    (call.state, answer.state) = (FlowState::ESTABLISHED, FlowState::ESTABLISHED);
    if has_room(call.counters) && FLOWS.insert(answer_key, answer, 0).is_ok() {
        if FLOWS.insert(key, call, 0).is_ok() {
            count_established(call, 1);
            return true;
        }
        let _ = FLOWS.remove(answer_key);
    }
    (call.state, answer.state) = (FlowState::EVICTABLE, FlowState::EVICTABLE);
    false
}

#[inline(always)]
fn has_room(counters: u32) -> bool {
    let Some(total) = ESTABLISHED.get(0) else { return false };
    let free = MAX_FLOWS.load().saturating_sub(*total);
    usages(counters).is_some_and(|[address, namespace]| {
        address.established < free * GREED && namespace.established < free * NAMESPACE_GREED
    })
}

#[inline(always)]
fn count_established(flow: &Flow, change: i32) {
    if !flow.role.is_original() {
        return;
    }
    if let Some([address, namespace]) = usages(flow.counters) {
        address.established = address.established.saturating_add_signed(change);
        namespace.established = namespace.established.saturating_add_signed(change);
    }
    if let Some(total) = entry(ESTABLISHED.get_ptr_mut(0)) {
        *total = total.saturating_add_signed(change);
    }
}

/// Closes one direction. `flow` must not be used afterwards.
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

/// Removes `flow`, which is stored under `key`, and its twin.
#[inline(never)]
pub fn forget(key: &Tuple, flow: &Flow) {
    let twin_key = flow.to.reversed();
    if let Some(twin) = find_twin(key, &twin_key) {
        remove(&twin_key, twin);
    }
    remove(key, flow);
}

#[inline(never)]
fn remove(key: &Tuple, flow: &Flow) {
    if flow.state == FlowState::ESTABLISHED {
        count_established(flow, -1);
    }
    // It may be in any table, or in two.
    let _ = RECENT.remove(key);
    let _ = SURGE.remove(key);
    let _ = FLOWS.remove(key);
}

/// Forgets the flow that would claim the replies to `direct`, unless it is an open connection.
#[inline(always)]
pub fn make_way_for(direct: &Tuple) {
    let key = direct.reversed();
    if let Some(flow) = find(&key).filter(|flow| flow.role.is_reply())
        && !(flow.state == FlowState::ESTABLISHED && key.protocol == Protocol::TCP)
    {
        forget(&key, flow);
    }
}
