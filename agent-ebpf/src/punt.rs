//! What the programs send to the agent: packets for its slow path, and notifications.

use bytemuck::{Pod, Zeroable};

use crate::{Ip, Mac};

/// The Ethernet type of a packet that is punted to the agent, which answers it or tries it again.
pub const PUNT_ETHER_TYPE: u16 = 0x88b6;

/// Why a packet was punted. It takes the place of the frame's source MAC.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Punt {
    /// A [`DropReason`](crate::DropReason).
    pub reason: u16,
    /// For a packet that is too big, the size that would fit.
    pub mtu: u16,
    pub padding: u16,
}

/// A record in the `NOTES` ring. Its `kind` says which other fields are set.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Notification {
    pub address: Ip,
    /// With [`Self::UNKNOWN_ROUTER`], the packet's source. `link` and `mac` say where it came from.
    pub from: Ip,
    pub link: u32,
    pub mac: Mac,
    pub kind: u16,
    /// With [`Self::UNTRANSLATED`], the [`DropReason`](crate::DropReason).
    pub reason: u32,
}

impl Notification {
    /// This node's port blocks of `address` are filling up.
    pub const PORT_PRESSURE: u16 = 1;
    /// A packet for `address` has come in on a link whose router the node does not know.
    pub const UNKNOWN_ROUTER: u16 = 2;
    /// A packet that came in on `link` could not be translated to its pod's identity.
    pub const UNTRANSLATED: u16 = 3;
    /// The answer to a [source test](crate::Probe::SOURCE_TEST) has come to `address`, on `link`.
    pub const SOURCE_TEST: u16 = 4;
}
