//! What the programs count.

use bytemuck::{Pod, Zeroable};

use crate::Tick;

/// One address's traffic on one CPU. `in` and `out` are counted on the pod's node only, so
/// their sums over all nodes count each packet once. Bytes start at the IP header.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Traffic {
    pub in_packets: u64,
    pub in_bytes: u64,
    pub out_packets: u64,
    pub out_bytes: u64,
    /// Packets that this node sent on to the pod's node.
    pub steered_packets: u64,
    pub dropped_packets: u64,
}

/// One address's or namespace's share of the flow tables. CPUs update it without locks, and the
/// agent's sweep corrects the drift.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Usage {
    pub established: u32,
    /// The flows opened in `tick`.
    pub opened: u32,
    pub tick: Tick,
}

macro_rules! drop_reasons {
    ($($variant:ident $label:literal,)*) => {
        /// Each indexes a pinned counter, so new ones go last. `docs/metrics.md` explains them.
        #[repr(u8)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum DropReason { $($variant,)* }

        impl DropReason {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub const fn label(self) -> &'static str {
                match self { $(Self::$variant => $label,)* }
            }
        }
    };
}

drop_reasons! {
    Unattached "unattached",
    ClosedPort "closed_port",
    NoEndpoint "no_endpoint",
    NodeUnreachable "node_unreachable",
    Malformed "malformed",
    UnsupportedProtocol "unsupported_protocol",
    TtlExpired "ttl_expired",
    OrphanFragment "orphan_fragment",
    OrphanIcmpError "orphan_icmp_error",
    EndpointGone "endpoint_gone",
    NoFreePort "no_free_port",
    ForgedSource "forged_source",
    NoMemory "no_memory",
    NoIdentity "no_identity",
    Masqueraded "masqueraded",
    Unsolicited "unsolicited",
    TooBig "too_big",
    TunnelRefused "tunnel_refused",
    SourceNotAllowed "source_not_allowed",
    UnhookedLink "unhooked_link",
    Proxied "proxied",
}

impl DropReason {
    /// The size of the `DROPS` map, with room for reasons to come.
    pub const SLOTS: u32 = 64;

    /// Whether such a packet goes to the agent's slow path, for an answer or another try.
    #[inline(always)]
    pub const fn is_punted(self) -> bool {
        matches!(self, Self::NoEndpoint | Self::TtlExpired) || self.is_recoverable()
    }

    /// Whether the agent may yet get the packet through, and so is the one to count it.
    #[inline(always)]
    pub const fn is_recoverable(self) -> bool {
        matches!(self, Self::TooBig | Self::OrphanFragment)
    }
}
