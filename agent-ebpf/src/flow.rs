//! Flows: what the programs record on a pod's node, and the agent expires.

use bytemuck::{Pod, Zeroable};

use crate::{Endpoint, FrontendKey, Ip, Mac, Port, Protocol, Tick, mix};

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Tuple {
    pub src: Ip,
    pub dst: Ip,
    pub src_port: Port,
    pub dst_port: Port,
    pub protocol: Protocol,
    /// Keeps apart the flows of gateways, whose private networks overlap.
    zone_high: u8,
    zone_low: u16,
}

impl Tuple {
    #[inline(always)]
    pub const fn new(src: Endpoint, dst: Endpoint, protocol: Protocol) -> Self {
        let (src_port, dst_port) = (src.port, dst.port);
        Self { src: src.ip, dst: dst.ip, src_port, dst_port, protocol, zone_high: 0, zone_low: 0 }
    }

    /// The zone is the low 24 bits of a link's index.
    #[inline(always)]
    pub const fn set_zone(&mut self, link: u32) {
        (self.zone_high, self.zone_low) = ((link >> 16) as u8, link as u16);
    }

    #[inline(always)]
    pub const fn zone(&self) -> u32 {
        (self.zone_high as u32) << 16 | self.zone_low as u32
    }

    /// The key that says `endpoint` is listed behind `frontend`.
    #[inline(always)]
    pub const fn listing(frontend: &FrontendKey, endpoint: Endpoint) -> Self {
        Self::new(Endpoint::new(frontend.ip, frontend.port), endpoint, frontend.protocol)
    }

    #[inline(always)]
    pub const fn source(&self) -> Endpoint {
        Endpoint::new(self.src, self.src_port)
    }

    #[inline(always)]
    pub const fn destination(&self) -> Endpoint {
        Endpoint::new(self.dst, self.dst_port)
    }

    #[inline(always)]
    pub const fn reversed(&self) -> Self {
        Self {
            src: self.dst,
            dst: self.src,
            src_port: self.dst_port,
            dst_port: self.src_port,
            ..*self
        }
    }

    #[inline(always)]
    pub const fn is_reverse_of(&self, other: &Self) -> bool {
        self.src.is(&other.dst)
            && self.dst.is(&other.src)
            && self.src_port.0 == other.dst_port.0
            && self.dst_port.0 == other.src_port.0
    }

    /// The hash that chooses a bucket. Every node computes the same, whatever its byte order.
    #[inline(always)]
    pub const fn hash(&self) -> u64 {
        self.hash_with(self.src_port)
    }

    #[inline(always)]
    pub const fn hash_with(&self, src_port: Port) -> u64 {
        let ports = (src_port.number() as u64) << 16 | self.dst_port.number() as u64;
        let hash = mix(u64::from_le(self.dst.0[1]), ports);
        let hash = mix(hash, u64::from_le(self.src.0[0]));
        mix(mix(hash, u64::from_le(self.src.0[1])), 0)
    }
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct FlowRole(u8);

impl FlowRole {
    /// From the client to the pod.
    pub const REQUEST: Self = Self(1);
    /// From the pod to the client, by the node's own routes.
    pub const REPLY: Self = Self(2);
    /// From the pod to a client that those routes would reach past our programs. The pod sees
    /// the public address as its client, and the reply goes the way the request came.
    pub const REPLY_VIA: Self = Self(3);
    /// Like [`Self::REPLY_VIA`], for a client on this node: the reply re-enters the node.
    pub const REPLY_INWARD: Self = Self(4);
    /// Not a translation: this node has sent the flow's packets down the daisy chain.
    pub const CHAINED: Self = Self(5);
    /// From a pod with an outbound identity.
    pub const OUTBOUND: Self = Self(6);
    /// From an outside server to such a pod.
    pub const OUTBOUND_REPLY: Self = Self(7);

    /// Whether this is the original direction, which opened the flow.
    #[inline(always)]
    pub const fn is_original(self) -> bool {
        matches!(self, Self::REQUEST | Self::OUTBOUND)
    }

    #[inline(always)]
    pub const fn is_reply(self) -> bool {
        matches!(self, Self::REPLY | Self::REPLY_VIA | Self::REPLY_INWARD)
    }
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct FlowState(u8);

impl FlowState {
    pub const OPENING: Self = Self(1);
    /// A reply has been seen.
    pub const REPLIED: Self = Self(2);
    /// The originator has shown that it got the reply, and the flow is safe from eviction.
    pub const ESTABLISHED: Self = Self(3);
    /// The flow is established, but stays in an LRU table as its address has used up its share.
    pub const EVICTABLE: Self = Self(4);
    pub const CLOSED: Self = Self(5);
}

/// How far one side of an open connection has been told of its end. Anyone can forge a FIN or a reset,
/// so neither counts until the side that got it has agreed.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Ending(u8);

impl Ending {
    pub const NONE: Self = Self(0);
    pub const FIN_SEEN: Self = Self(1);
    pub const FIN_ACKNOWLEDGED: Self = Self(2);
    /// A reset that may have been accepted. Both sides have this until either sends anything else.
    pub const RESET: Self = Self(3);
}

/// One direction of a flow. Its key is the packet's tuple. The reverse entry's key is `to`, reversed.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Flow {
    /// The tuple after translation.
    pub to: Tuple,
    pub seen: Tick,
    /// The [`local_set`](crate::Frontend::local_set) or [`grant`](crate::LocalPod::grant) under which
    /// the flow was last found good.
    pub checked: u32,
    /// The TCP number that the other side must show, and that a forger cannot know. While the flow
    /// opens, it is this side's sequence number. Afterwards it is this side's acknowledgement.
    pub expected: u32,
    /// The link that leads to the remote end, and for [`FlowRole::REPLY_VIA`], the MAC there.
    pub via_link: u32,
    pub via_mac: Mac,
    pub role: FlowRole,
    pub state: FlowState,
    /// The address's [`counters`](crate::PublicAddress::counters).
    pub counters: u32,
    /// Non-zero if it was opened beyond its address's allowance, and so is in the overflow table.
    pub is_overflow: u8,
    pub ending: Ending,
    /// With [`Ending::FIN_SEEN`]: the low half of the acknowledgement that the FIN calls for.
    pub fin: u16,
}

impl Flow {
    /// RFC 4787 recommends five minutes.
    pub const UDP_IDLE_SECONDS: u32 = 300;
    /// As kube-proxy sets for conntrack.
    pub const TCP_IDLE_SECONDS: u32 = 24 * 60 * 60;
    /// For TCP that is opening or closing.
    pub const TRANSIENT_IDLE_SECONDS: u32 = 30;

    /// Whether this flow would be over had it last been used at `seen`.
    #[inline(always)]
    pub fn is_idle(&self, seen: Tick, now: Tick) -> bool {
        let limit = match (self.state, self.to.protocol) {
            _ if self.ending == Ending::RESET => Self::TRANSIENT_IDLE_SECONDS,
            (FlowState::CLOSED, _) => Self::TRANSIENT_IDLE_SECONDS,
            (FlowState::ESTABLISHED | FlowState::EVICTABLE, Protocol::TCP) => {
                Self::TCP_IDLE_SECONDS
            }
            (_, Protocol::TCP) => Self::TRANSIENT_IDLE_SECONDS,
            _ => Self::UDP_IDLE_SECONDS,
        };
        now > seen.after(limit)
    }

    /// Whether this flow must give up its port when ports are short. One exchange over UDP, and a
    /// connection that is closed or half closed, do so before they are idle.
    #[inline(always)]
    pub fn is_spare(&self, reverse: &Self, seen: Tick, now: Tick) -> bool {
        let is_half_closed =
            self.ending == Ending::FIN_ACKNOWLEDGED || reverse.ending == Ending::FIN_ACKNOWLEDGED;
        match self.state {
            FlowState::CLOSED => now > seen.after(1),
            FlowState::ESTABLISHED | FlowState::EVICTABLE if !is_half_closed => {
                self.is_idle(seen, now)
            }
            _ => now > seen.after(Self::TRANSIENT_IDLE_SECONDS),
        }
    }
}
