//! Reading and writing a packet's headers, the same way in XDP and in TC.

#[macro_use]
mod verified_once;

pub mod checksum;
mod context;
mod frame;
pub mod parse;
pub mod rewrite;
mod skb;
mod tcp;
mod unaligned;
mod verdict;
mod xdp;

pub use self::context::{FrontendMatch, Packet, PacketKind, Ports};
pub use self::frame::{Frame, IP_HEADER, Macs};
pub use self::skb::{Mark, Skb};
pub use self::verdict::Verdict;
pub use self::xdp::XdpFrame;
