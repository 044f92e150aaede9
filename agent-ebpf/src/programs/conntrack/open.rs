//! Recording a new flow.

use lodestone_ebpf::{Blocks, DropReason, Ending, FlowRole, FlowState, Tuple};

use super::table::{self, Evict};
use super::{ports, shares};
use crate::kernel;
use crate::maps::{OVERFLOW_FLOWS, UNCONFIRMED_FLOWS};
use crate::packet::{Packet, Ports};

/// Starts [`Packet::new_entry`] as the reply entry of a flow that translates nothing. The caller then
/// changes [`Packet::to`], and calls [`open`].
#[inline(never)]
pub fn begin(packet: &mut Packet, role: FlowRole, checked: u32) {
    let flow = &mut packet.new_entry;
    (flow.seen, flow.checked, flow.expected, flow.via_link) = (kernel::now(), checked, 0, 0);
    (flow.ending, flow.fin) = (Ending::NONE, 0);
    (flow.role, flow.state, flow.counters) = (role, FlowState::OPENING, packet.counters);
    flow.is_overflow = shares::overflows(packet.counters, flow.seen).into();
    flow.to = packet.tuple.reversed();
    packet.to = packet.tuple;
}

/// Writes both entries of the flow. If its replies would look like another flow's, [`Packet::to`]
/// gets another source port, from `blocks` if they are given.
#[inline(always)]
pub fn open(packet: &mut Packet, blocks: Option<&mut Blocks>) -> Result<(), DropReason> {
    let (reply_key, entry) = (&mut packet.reply_key, &mut packet.new_entry);
    write_reversed(reply_key, &packet.to);
    // With no port to change, the newest flow replaces the one before.
    let has_port = matches!(packet.ports, Ports::Pair | Ports::EchoRequest);
    let evict = if has_port { Evict::Idle } else { Evict::Any };
    let is_inserted = table::insert_reply(reply_key, entry, evict)
        || (has_port && ports::insert_on_another_port(reply_key, entry, blocks));
    if !is_inserted {
        return Err(DropReason::NoFreePort);
    }
    packet.to.src_port = reply_key.dst_port;

    entry.to = packet.to;
    entry.role =
        if entry.role == FlowRole::OUTBOUND_REPLY { FlowRole::OUTBOUND } else { FlowRole::REQUEST };
    // A `CHAINED` entry for this flow may be in the other table, and would hide the new one.
    let other_table = if entry.is_overflow == 0 { &OVERFLOW_FLOWS } else { &UNCONFIRMED_FLOWS };
    let _ = other_table.remove(&packet.tuple);
    if table::store_evictable(&packet.tuple, entry, 0) { Ok(()) } else { Err(DropReason::NoMemory) }
}

/// A call of its own, so that the copy takes none of its caller's stack.
#[inline(never)]
fn write_reversed(to: &mut Tuple, from: &Tuple) {
    *to = from.reversed();
}

/// Remembers that this node has sent a packet of this flow down the daisy chain.
#[inline(never)]
pub fn note_chained(packet: &mut Packet) {
    // SAFETY: the entry is only saved, and no caller holds one, by the contract of `find`.
    let known = unsafe { table::find_evictable(&packet.tuple, table::OWN_COPY) };
    if let Some(entry) = known.filter(|entry| entry.role == FlowRole::CHAINED) {
        if core::mem::replace(&mut entry.seen, kernel::now()) != entry.seen {
            table::save(&packet.tuple, entry);
        }
    } else {
        begin(packet, FlowRole::CHAINED, 0);
        // Without the entry, the next packet only goes down the chain once more.
        table::store_evictable(&packet.tuple, &packet.new_entry, 0);
    }
}
