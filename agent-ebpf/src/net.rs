//! The basic values of the maps. Addresses and ports are in network byte order.

use core::fmt;
use core::net::{IpAddr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};

/// An address of either family. IPv4 is held mapped, so one body of logic serves both.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Ip(pub [u64; 2]);

impl Ip {
    const MAPPED: u64 = 0xffff << 32;

    #[inline(always)]
    pub const fn v4(octets: [u8; 4]) -> Self {
        Self([0, (Self::MAPPED | u32::from_be_bytes(octets) as u64).to_be()])
    }

    #[inline(always)]
    pub fn v6(octets: [u8; 16]) -> Self {
        Self(bytemuck::cast(octets))
    }

    #[inline(always)]
    pub const fn is_v4(&self) -> bool {
        self.0[0] == 0 && u64::from_be(self.0[1]) >> 32 == Self::MAPPED >> 32
    }

    #[inline(always)]
    pub const fn v4_octets(&self) -> [u8; 4] {
        (u64::from_be(self.0[1]) as u32).to_be_bytes()
    }

    #[inline(always)]
    pub fn octets(&self) -> [u8; 16] {
        bytemuck::cast(self.0)
    }

    #[inline(always)]
    pub const fn is_unset(&self) -> bool {
        self.0[0] | self.0[1] == 0
    }

    /// `==` without the call to `memcmp`, which BPF does a byte at a time.
    #[inline(always)]
    pub const fn is(&self, other: &Self) -> bool {
        (self.0[0] ^ other.0[0]) | (self.0[1] ^ other.0[1]) == 0
    }
}

impl From<IpAddr> for Ip {
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self::v4(ip.octets()),
            IpAddr::V6(ip) => Self::v6(ip.octets()),
        }
    }
}

impl From<Ip> for IpAddr {
    fn from(ip: Ip) -> Self {
        Ipv6Addr::from(ip.octets()).to_canonical()
    }
}

impl fmt::Debug for Ip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        IpAddr::from(*self).fmt(f)
    }
}

#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Port(pub u16);

impl Port {
    #[inline(always)]
    pub const fn new(number: u16) -> Self {
        Self(number.to_be())
    }

    #[inline(always)]
    pub const fn number(self) -> u16 {
        u16::from_be(self.0)
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}

/// An IP protocol number.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Protocol(pub u8);

impl Protocol {
    pub const ICMP: Self = Self(1);
    pub const TCP: Self = Self(6);
    pub const UDP: Self = Self(17);
    pub const ICMPV6: Self = Self(58);
    pub const SCTP: Self = Self(132);
}

/// An address and a port.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Endpoint {
    pub ip: Ip,
    pub port: Port,
    /// Non-zero for a server outside the cluster, whose replies come back from the wire.
    pub is_external: u16,
    padding: u32,
}

impl Endpoint {
    #[inline(always)]
    pub const fn new(ip: Ip, port: Port) -> Self {
        Self { ip, port, is_external: 0, padding: 0 }
    }
}

/// An Ethernet address, as the three words that BPF copies it in.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Mac([u16; 3]);

impl Mac {
    #[inline(always)]
    pub fn new(octets: [u8; 6]) -> Self {
        Self(bytemuck::cast(octets))
    }

    #[inline(always)]
    pub fn octets(&self) -> [u8; 6] {
        bytemuck::cast(self.0)
    }

    /// `==` without the call to `memcmp`.
    #[inline(always)]
    pub const fn is(&self, other: &Self) -> bool {
        (self.0[0] ^ other.0[0]) | (self.0[1] ^ other.0[1]) | (self.0[2] ^ other.0[2]) == 0
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.octets();
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

impl fmt::Debug for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The monotonic clock in units of 2³⁰ ns, about a second.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Tick(pub u32);

impl Tick {
    #[inline(always)]
    pub const fn from_nanos(nanos: u64) -> Self {
        Self((nanos >> 30) as u32)
    }

    /// At least `seconds` later.
    #[inline(always)]
    pub const fn after(self, seconds: u32) -> Self {
        Self(self.0 + seconds)
    }
}

/// Folds `word` into `hash`. Nodes must agree on it across releases, so it never changes.
#[inline(always)]
pub const fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}
