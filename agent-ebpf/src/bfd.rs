//! BFD offload: the programs answer the router, so a session outlasts a busy or restarting agent.

use bytemuck::{Pod, Zeroable};

use crate::{Ip, Port};

/// A control packet with no authentication, as it is on the wire.
pub type BfdPacket = [u64; 3];

/// A session that is up, keyed by the local discriminator.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct BfdSession {
    pub local: Ip,
    pub remote: Ip,
    /// When `heard` arrived, in nanoseconds.
    pub heard_at: u64,
    /// The router's last packet, which the programs write.
    pub heard: BfdPacket,
    /// The packet to answer with, which the agent writes.
    pub answer: BfdPacket,
    pub link: u32,
    pub source_port: Port,
    pub unused: u16,
}
