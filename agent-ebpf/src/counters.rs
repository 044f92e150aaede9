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
    ($($variant:ident $label:literal: $meaning:literal, $advice:literal;)*) => {
        /// Each reason is the index of a pinned counter, so a new one goes last. The table in
        /// `docs/reasons.md` is generated from this list.
        #[repr(u8)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum DropReason { $(#[doc = $meaning] $variant,)* }

        impl DropReason {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub const fn label(self) -> &'static str {
                match self { $(Self::$variant => $label,)* }
            }

            /// What the reason means, and what to do about it, in Markdown.
            pub const fn explanation(self) -> [&'static str; 2] {
                match self { $(Self::$variant => [$meaning, $advice],)* }
            }
        }
    };
}

drop_reasons! {
    Unattached "unattached":
        "Nothing is attached to the address. A claim holds it, or it is in a BGP aggregate.",
        "Attach the claim.";
    ClosedPort "closed_port":
        "No Service on the address has the port.",
        "Nothing. Port scans look like this.";
    NoEndpoint "no_endpoint":
        "The port has no ready pod. The client is refused at once.",
        "Check the Service's pods.";
    NodeUnreachable "node_unreachable":
        "There is no way to the pod's node, or that node has no programs yet and sent the packet back.",
        "Check the claim's `Ready` condition, and the node's routes.";
    Malformed "malformed":
        "The packet is truncated, or has a bad header.",
        "Nothing.";
    UnsupportedProtocol "unsupported_protocol":
        "The packet is not TCP, UDP, SCTP, ping or an ICMP error.",
        "Give the pod a whole address.";
    TtlExpired "ttl_expired":
        "The packet had no hops left. The sender is told.",
        "Nothing. Traceroute looks like this.";
    OrphanFragment "orphan_fragment":
        "The datagram's first fragment did not come within two seconds.",
        "Nothing.";
    OrphanIcmpError "orphan_icmp_error":
        "The packet is an ICMP error about a flow that the node does not know.",
        "Nothing.";
    EndpointGone "endpoint_gone":
        "The flow's pod has left, or has lost its identity.",
        "Nothing.";
    NoFreePort "no_free_port":
        "No source port was free for a new flow.",
        "Check the identity's conditions.";
    ForgedSource "forged_source":
        "A pod sent the packet from a public address, or from another pod's address.",
        "Find the pod.";
    NoMemory "no_memory":
        "The packet could not be rewritten, or its flow could not be recorded.",
        "Give the agent more memory.";
    NoIdentity "no_identity":
        "The pod's identity has no address of the packet's family.",
        "Bind the claim, or make it `Dual`.";
    Masqueraded "masqueraded":
        "The packet is from a pod with an identity, and already had the node's address.",
        "Find what removes the nftables table `inet lodestone`.";
    Unsolicited "unsolicited":
        "The packet is for an outbound identity, and is not a reply.",
        "Nothing.";
    TooBig "too_big":
        "The packet does not fit the tunnel, and may not be fragmented. The sender is told.",
        "Raise the MTU between nodes.";
    TunnelRefused "tunnel_refused":
        "The packet came through the tunnel, but not from a node, or not for a public address.",
        "Find the sender.";
    SourceNotAllowed "source_not_allowed":
        "The client is outside the Service's `loadBalancerSourceRanges`.",
        "Nothing.";
    UnhookedLink "unhooked_link":
        "The packet is from a pod with an identity, and was routed out of a link that has no programs.",
        "[Exclude that network](outbound.md#packets-that-cannot-take-the-identity).";
    Proxied "proxied":
        "The packet is from a pod with an identity, and a proxy on the node took it.",
        "Remove the L7 policy, or exclude the destination.";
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
