//! The gRPC contracts, and the names that both ends must agree on.

mod encoded;
pub mod limits;
pub mod provisioner;
pub mod reasons;

pub use encoded::EncodedUpdate;

/// Controller to agent: see `agent.proto`.
pub mod agent {
    tonic::include_proto!("lodestone.agent.v1");
    tonic::include_proto!("server/lodestone.agent.v1");

    impl std::fmt::Debug for Password {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.debug_struct("Password").finish_non_exhaustive()
        }
    }
}

/// A hash of a pod's UID, which the API server chooses at random. An empty UID gives 0.
pub fn pod_digest(uid: &str) -> u64 {
    uid.bytes().fold(0, |digest, byte| (digest ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// How an agent finds and trusts the controller, with neither DNS nor API rights: the leader
/// keeps a ConfigMap with these keys, and the kubelet mounts it into each agent.
pub mod discovery {
    /// The PEM certificates of every CA that is trusted now.
    pub const CA_BUNDLE: &str = "ca.crt";
    /// One `address:port` a line: the controller's Service, then its pods. An agent tries all.
    pub const ENDPOINTS: &str = "endpoints";
    /// The name in the controller's certificate.
    pub const SERVER_NAME: &str = "lodestone-controller";
}

/// The source ports of an outbound identity, in blocks that nodes own.
pub mod blocks {
    use std::ops::{Range, RangeInclusive};

    pub const SIZE: u32 = 256;
    /// The blocks that can be granted.
    pub const NUMBERS: Range<u32> = 64..256;
    /// The ports of those blocks, which a Service on the same address cannot use.
    pub const PORTS: RangeInclusive<u16> = (NUMBERS.start * SIZE) as u16..=u16::MAX;
}
