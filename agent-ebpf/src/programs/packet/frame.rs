//! The interface to a frame's bytes, which XDP and TC each implement.

use core::arch::asm;
use core::ffi::c_void;

use lodestone_ebpf::{Ip, Mac, Port, Probe};
use network_types::arp::ArpHdr;
use network_types::eth::EthHdr;
use network_types::ip::{Ipv4Hdr, Ipv6Hdr};

use super::checksum::{Delta, Field};

/// The offset of the outer IP header.
pub const IP_HEADER: u32 = EthHdr::LEN as u32;

/// The start of an Ethernet header.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Macs {
    pub dst: Mac,
    pub src: Mac,
}

/// A type that can be read from a packet and written to one.
///
/// # Safety
/// Any bytes must be a valid value, and the type must have no padding.
pub unsafe trait Wire: Copy {}

macro_rules! wire_types {
    ($($name:ty),*) => {$(
        // SAFETY: it is `repr(C)` or transparent, and made of integers with no gaps.
        unsafe impl Wire for $name {}
    )*};
}

wire_types!(u8, u16, u32, u64, Ip, Macs, Port, Probe, ArpHdr, Ipv4Hdr, Ipv6Hdr);

// SAFETY: an array has no gaps between its elements.
unsafe impl<T: Wire, const N: usize> Wire for [T; N] {}

/// Offsets count from the start of the Ethernet header. A method returns `None` if the frame is too
/// short, or if the kernel refuses.
pub trait Frame: Copy {
    const IS_XDP: bool;
    /// The same frame, for code that seldom runs: slower, but with fewer branches to verify.
    type Cold: Frame;

    fn cold(self) -> Self::Cold;
    fn context(self) -> *mut c_void;
    /// The link that the program is running on.
    fn link(self) -> u32;
    /// Whether the program is running on a member of that link, before the bond has dropped the copies
    /// of a broadcast that its other members got.
    fn is_ahead_of_a_bond(self) -> bool;
    fn holds(self, length: u32) -> bool;
    /// How many packets on the wire this one stands for.
    fn segments(self) -> u32;
    /// The payload of each of those packets, or 0 if there is only one.
    fn segment_size(self) -> u32;
    fn load<T: Wire>(self, offset: u32) -> Option<T>;
    /// Writes the Ethernet header, or bytes whose change a checksum field makes up for.
    fn store<T: Wire>(self, offset: u32, value: T) -> Option<()>;
    /// Writes other bytes, and updates the sum of the packet that the NIC has computed.
    fn store_summed<T: Wire>(self, offset: u32, value: T) -> Option<()>;
    /// Updates a transport checksum for changes to its pseudo-header and to its own bytes.
    fn adjust_checksum(self, field: Field, pseudo_header: Delta, content: Delta) -> Option<()>;
    fn resize(self, length: u32) -> Option<()>;
    /// Makes room for a UDP tunnel's headers after the Ethernet header, which must be written anew.
    fn grow(self, bytes: u32, ipv6: bool) -> Option<()>;
    /// Removes a tunnel's headers. `to_ipv6` gives the inner family, if that differs from the outer.
    fn shrink(self, bytes: u32, to_ipv6: Option<bool>) -> Option<()>;

    /// XDP can only send to links whose driver allows it, so it leaves other links to TC.
    #[inline(always)]
    fn reaches(self, link: u32) -> bool {
        !Self::IS_XDP || link == self.link()
    }
}

/// No header of interest starts further in.
pub const MAX_OFFSET: u32 = 0x3ff;

/// The address of a `T` at `offset`, if the frame's linear part holds all of it. It may be unaligned.
/// This is in assembly because LLVM turns a bounds check into forms that the verifier cannot follow.
///
/// # Safety
/// `context` must be the program's. It must have the frame's start at `DATA`, and its end next.
#[inline(always)]
pub(super) unsafe fn locate<T, const DATA: usize>(
    context: *mut c_void,
    offset: u32,
) -> Option<*mut T> {
    let start: *mut T;
    // SAFETY: reads the context's two pointers, and compares them.
    unsafe {
        asm!(
            "{start} = *(u32 *)({ctx} + {DATA})",
            "{end} = *(u32 *)({ctx} + {DATA_END})",
            "{offset} &= {MAX_OFFSET}",
            "{start} += {offset}",
            "{offset} = {start}",
            "{offset} += {SIZE}",
            "if {offset} <= {end} goto +1",
            "{start} = 0",
            ctx = in(reg) context,
            offset = inout(reg) u64::from(offset) => _,
            start = out(reg) start,
            end = out(reg) _,
            DATA = const DATA,
            DATA_END = const DATA + size_of::<u32>(),
            MAX_OFFSET = const MAX_OFFSET,
            SIZE = const size_of::<T>(),
            options(nostack, readonly),
        );
    }
    (!start.is_null()).then_some(start)
}

#[inline(always)]
pub(super) fn succeeded(result: i64) -> Option<()> {
    (result == 0).then_some(())
}
