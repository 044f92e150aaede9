//! The clock that the programs stamp flows with.

use lodestone_ebpf::Tick;
use rustix::time::{ClockId, clock_gettime};

pub fn now() -> Tick {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    Tick::from_nanos(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}
