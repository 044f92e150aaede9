//! The frames by which nodes watch each other. The programs answer them, so an answer shows that
//! the datapath works, whatever the agent is doing.

use core::hash::Hasher;

use bytemuck::{Pod, Zeroable};
use siphasher::sip::SipHasher24;

#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct ProbeKey(pub [u64; 2]);

impl ProbeKey {
    /// The cookie that shows that a tunnelled packet is from a node, and not from one of its pods.
    pub fn tunnel_cookie(&self) -> u64 {
        self.sign(&[u64::from_le_bytes(*b"LODEv1 >")])
    }

    #[inline(always)]
    pub fn sign(&self, words: &[u64]) -> u64 {
        let mut hasher = SipHasher24::new_with_keys(self.0[0], self.0[1]);
        words.iter().for_each(|word| hasher.write_u64(*word));
        hasher.finish()
    }
}

/// Follows the Ethernet header, or between segments, the tunnel's UDP header. The words are
/// little-endian, as are all our targets.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Probe {
    pub kind: u64,
    /// The ID of the node that is probed.
    pub node: u64,
    /// Random, so that no answer can be recorded and played back.
    pub nonce: u64,
    pub signature: u64,
}

impl Probe {
    /// IEEE 802's first type for local use. No router forwards it, so no pod or client can send it.
    pub const ETHER_TYPE: u16 = 0x88b5;
    pub const QUESTION: u64 = u64::from_le_bytes(*b"LODEv1 ?");
    pub const ANSWER: u64 = u64::from_le_bytes(*b"LODEv1 !");

    /// The nonce of a probe that tests which sources a switch carries. The programs pass its answer
    /// to the agent as a [`Notification`](crate::Notification), as it may be to no address of ours.
    pub const SOURCE_TEST: u64 = u64::from_le_bytes(*b"LODEv1 @");

    #[inline(always)]
    pub fn signed(key: &ProbeKey, kind: u64, node: u64, nonce: u64) -> Self {
        Self { kind, node, nonce, signature: key.sign(&[kind, node, nonce]) }
    }

    #[inline(always)]
    pub fn is_signed(&self, key: &ProbeKey) -> bool {
        self.signature == key.sign(&[self.kind, self.node, self.nonce])
    }
}
