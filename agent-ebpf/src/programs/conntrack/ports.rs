//! Finding a source port under which a flow's replies can be told from all others.

use core::ffi::c_void;

use aya_ebpf::helpers::generated as helpers;
use lodestone_ebpf::{Blocks, Flow, Port, Tuple};

use super::table::{self, Evict};
use crate::kernel::{self, random};
use crate::report::notify;

/// How many ports a flow with no blocks may use: the upper three quarters.
const OPEN_RANGE: u32 = 0xc000;
/// After this many random ports, the scan goes through them in order, so that it misses none.
const RANDOM_ATTEMPTS: u32 = 16;
/// This many failures in a row become common once about a third of the ports are in use.
const ATTEMPTS_UNDER_PRESSURE: u32 = 3;
/// The pause after a full scan has failed, which keeps such scans to a small share of a core.
const REST_NANOSECONDS: u64 = 100_000_000;

#[inline(always)]
fn nth_port(blocks: &Blocks, n: u32) -> Port {
    let block = (n >> 8) % blocks.count.max(1);
    Port::new(u16::from_be_bytes([blocks.numbers[usize::from(block as u8)], n as u8]))
}

#[inline(always)]
pub fn random_port(blocks: &Blocks) -> Port {
    nth_port(blocks, random())
}

struct Scan<'a> {
    key: &'a mut Tuple,
    reply: &'a Flow,
    blocks: Option<&'a mut Blocks>,
    start: u32,
    failures: u32,
}

/// Stores `reply` under `key` with some other destination port.
#[inline(never)]
pub fn insert_on_another_port(key: &mut Tuple, reply: &Flow, blocks: Option<&mut Blocks>) -> bool {
    let limit = match &blocks {
        Some(blocks) if kernel::nanoseconds() >= blocks.rest_until => {
            RANDOM_ATTEMPTS + (blocks.count << 8)
        }
        _ => 4 * RANDOM_ATTEMPTS,
    };
    let mut scan = Scan { key, reply, blocks, start: random() >> 1, failures: 0 };
    // SAFETY: `attempt` takes the context that it is given here, which outlives the call.
    unsafe { helpers::bpf_loop(limit, attempt as *mut c_void, (&raw mut scan).cast(), 0) };

    let found = scan.failures < limit;
    if let Some(blocks) = scan.blocks {
        if !found && limit > 4 * RANDOM_ATTEMPTS {
            blocks.rest_until = kernel::nanoseconds() + REST_NANOSECONDS;
        }
        if scan.failures >= ATTEMPTS_UNDER_PRESSURE && blocks.pressed != reply.seen {
            blocks.pressed = reply.seen;
            notify::port_pressure(&scan.key.dst);
        }
    }
    found
}

/// The body of the loop, which returns 1 to end it.
extern "C" fn attempt(index: u64, scan: &mut Scan) -> i64 {
    let index = index as u32;
    let (n, evict) = if index < RANDOM_ATTEMPTS {
        (random(), Evict::Idle)
    } else {
        (scan.start + index, Evict::Spare)
    };
    scan.key.dst_port = match &scan.blocks {
        Some(blocks) => nth_port(blocks, n),
        None => Port::new(!((n % OPEN_RANGE) as u16)),
    };
    if table::insert_reply(scan.key, scan.reply, evict) {
        return 1;
    }
    scan.failures = index + 1;
    0
}
