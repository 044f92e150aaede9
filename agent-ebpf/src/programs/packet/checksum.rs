//! Internet checksums, updated from what changed (RFC 1624). Words stay in wire order.

use core::ops::Add;

use lodestone_ebpf::{Ip, Port};

/// A ones' complement sum, not yet folded.
#[derive(Clone, Copy, Default)]
pub struct Delta(u64);

impl Delta {
    pub const NONE: Self = Self(0);

    /// The sum of eight bytes that are added to a packet.
    #[inline(always)]
    pub fn of(words: u64) -> Self {
        Self((words >> 32) + (words & 0xffff_ffff))
    }

    #[inline(always)]
    pub fn word(old: u16, new: u16) -> Self {
        Self(u64::from(!old) + u64::from(new))
    }

    /// A mapped address's prefix cancels out, so this is right for both families.
    #[inline(always)]
    pub fn ip(old: &Ip, new: &Ip) -> Self {
        Self::of(!old.0[0]) + Self::of(!old.0[1]) + Self::of(new.0[0]) + Self::of(new.0[1])
    }

    #[inline(always)]
    pub fn port(old: Port, new: Port) -> Self {
        Self::word(old.0, new.0)
    }

    #[inline(always)]
    pub fn folded(self) -> u16 {
        let fold = |sum: u64| (sum >> 16) + (sum & 0xffff);
        fold(fold(fold(self.0))) as u16
    }

    #[inline(always)]
    pub fn applied_to(self, checksum: u16) -> u16 {
        !(self + Self(u64::from(!checksum))).folded()
    }
}

impl Add for Delta {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

/// A transport checksum's place in the frame.
#[derive(Clone, Copy)]
pub struct Field {
    pub offset: u32,
    /// In UDP, zero means that there is no checksum.
    pub optional: bool,
}

impl Field {
    #[inline(always)]
    pub fn adjusted(self, old: u16, delta: Delta) -> u16 {
        match delta.applied_to(old) {
            _ if self.optional && old == 0 => 0,
            0 if self.optional => 0xffff,
            new => new,
        }
    }
}

/// How SCTP's CRC changes when the first four of `length` bytes change by `change`, as XOR.
/// A CRC is linear, so that is `change` times x to the power of the length in bits.
///
/// It is exported so that the verifier checks its loops once, not on every path that leads here.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn crc32c_change(mut change: u32, length: u32) -> u32 {
    // Bits are reflected: the highest is x⁰.
    const ONE: u32 = 1 << 31;
    let mut power = ONE >> 8;
    for bit in 0..16 {
        let is_set = core::hint::black_box((length >> bit & 1).wrapping_neg());
        change = multiply(change, power & is_set | ONE & !is_set);
        power = multiply(power, power);
    }
    change
}

#[inline(always)]
fn multiply(a: u32, mut b: u32) -> u32 {
    const POLYNOMIAL: u32 = 0x82f6_3b78;
    let mut product = 0;
    for bit in (0..32).rev() {
        // Masks that LLVM cannot see through, or it would make branches of them.
        product ^= b & core::hint::black_box((a >> bit & 1).wrapping_neg());
        b = b >> 1 ^ POLYNOMIAL & core::hint::black_box((b & 1).wrapping_neg());
    }
    product
}
