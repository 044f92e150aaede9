//! The kernel's clock, random numbers and address families.

use aya_ebpf::helpers::generated as helpers;
use lodestone_ebpf::Tick;

pub const AF_INET: u8 = 2;
pub const AF_INET6: u8 = 10;

/// The monotonic clock, to within a few milliseconds. The exact one costs more to read.
#[inline(always)]
pub fn nanoseconds() -> u64 {
    // SAFETY: takes no arguments.
    unsafe { helpers::bpf_ktime_get_coarse_ns() }
}

#[inline(always)]
pub fn exact_nanoseconds() -> u64 {
    // SAFETY: takes no arguments.
    unsafe { helpers::bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn now() -> Tick {
    Tick::from_nanos(nanoseconds())
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: takes no arguments.
    unsafe { helpers::bpf_get_prandom_u32() }
}
