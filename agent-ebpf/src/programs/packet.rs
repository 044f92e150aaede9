//! What is known of the packet in hand, and what to do with it.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use lodestone_ebpf::{
    BUCKETS_PER_PAGE, DropReason, Endpoint, Flow, FrontendKey, Mac, NodeSlot, Port, Protocol,
    SourceList, Tuple,
};
use network_types::eth::EthHdr;

use crate::maps::entry;

/// Where the outer IP header starts.
pub const NETWORK: u32 = EthHdr::LEN as u32;

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    /// On its way, changed or not.
    Pass,
    /// Out of [`Packet::out_link`].
    Send,
    /// The same, to the gateway that is in the place of the tuple's destination.
    SendByGateway,
    /// To the node [`Packet::node`], with the TTL [`Packet::ttl`]. It does not leave `serve`.
    Steer,
    /// To a pod, as [`Packet::to`] and by way of [`Packet::out_link`]. Nor does this.
    Deliver,
    /// Into the node, as if from [`Packet::out_link`].
    Enter,
    /// Back the way it came: to the wire from ingress, into the node from egress.
    Back,
    Drop(DropReason),
}

impl Verdict {
    /// This verdict, if the frame could be written.
    #[inline(always)]
    pub fn once(self, written: Option<()>) -> Self {
        if written.is_some() { self } else { Self::Drop(DropReason::NoMemory) }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Has its transport header.
    Segment,
    /// A later fragment. Its tuple has the ports of the first.
    Tail,
    /// A later fragment whose first has not been seen.
    Stray,
    /// An ICMP error. Its tuple is that of a reply to the packet it quotes.
    Error,
}

/// What stands for ports in the packet, or in the one that an error quotes.
#[derive(Clone, Copy, PartialEq)]
pub enum Ports {
    None,
    Pair,
    /// The identifier is the source port, and the other is [`ECHO_PORT`].
    EchoRequest,
    EchoReply,
}

/// How much of [`Packet::bucket`] is this packet's.
#[derive(Clone, Copy, PartialEq)]
pub enum Found {
    Nothing,
    /// Only the owner, which is that of an outbound identity's port block.
    Block,
    Bucket,
}

pub const ECHO_PORT: Port = Port::new(7);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Macs {
    pub dst: Mac,
    pub src: Mac,
}

/// It lives in a per-CPU map, as all of a program's calls together have only 512 bytes of stack.
pub struct Packet {
    pub tuple: Tuple,
    /// What the tuple is to become.
    pub to: Tuple,
    /// The offset of the transport header.
    pub transport: u32,
    /// The same, in the packet that an ICMP error quotes. 0 if that has none.
    pub quoted_transport: u32,
    /// From the IP header on.
    pub length: u32,
    pub sequence: u32,
    pub acknowledged: u32,
    /// The length of the TCP header.
    pub tcp_header: u32,
    /// The index of the public address's counters, once that is known.
    pub counters: u32,
    pub out_link: u32,
    pub node: NodeSlot,
    /// For a packet that is too big, the size that would fit.
    pub mtu: u16,
    pub tcp: TcpFlags,
    pub kind: Kind,
    pub ports: Ports,
    pub ttl: u8,
    pub ipv6: bool,
    /// From this node or one of its pods.
    pub from_inside: bool,
    pub found: Found,

    // Left as the last packet had them, until a step fills them in.
    pub bucket: Bucket,
    /// The endpoint that has been chosen.
    pub pod: Endpoint,
    /// The flow that is being opened.
    pub opening: Flow,
    /// The key of its flow's shortcut.
    pub shortcut: Tuple,
}

/// A packet's place among its port's buckets.
pub struct Bucket {
    /// With the page's index.
    pub key: FrontendKey,
    pub hash: u64,
    /// These seven are from its [`Frontend`](lodestone_ebpf::Frontend).
    pub owner: NodeSlot,
    pub keeps_local: u8,
    pub is_delegated: u8,
    pub sources: SourceList,
    pub local_set: u32,
    pub local_ready: u32,
    pub affinity_seconds: u32,
    /// What this node has noted: that it has asked for the flow, or for the client.
    pub asked: bool,
    pub client_is_elsewhere: bool,
    /// No node has a ready pod by its own account, so the one that was ready last takes the flow.
    pub is_last_resort: bool,
}

impl Bucket {
    #[inline(always)]
    pub fn index(&self) -> usize {
        self.hash as usize % BUCKETS_PER_PAGE
    }
}

#[map]
static PACKETS: PerCpuArray<Packet> = PerCpuArray::with_max_entries(2, 0);

impl Packet {
    #[inline(always)]
    pub fn in_hand(from_inside: bool) -> Option<&'static mut Self> {
        entry(PACKETS.get_ptr_mut(0)).map(|packet| packet.cleared(from_inside))
    }

    /// The packet in hand again. Linux 6.1 takes no map's key from the argument of a function that is
    /// [`verified_once`], but takes one from this.
    #[inline(always)]
    pub fn again() -> Option<&'static mut Self> {
        entry(PACKETS.get_ptr_mut(0))
    }

    /// Room for an ICMP error's other header.
    #[inline(always)]
    pub fn second() -> Option<&'static mut Self> {
        entry(PACKETS.get_ptr_mut(1)).map(|packet| packet.cleared(false))
    }

    /// Of all that reading the IP header does not overwrite.
    #[inline(always)]
    pub fn cleared(&mut self, from_inside: bool) -> &mut Self {
        (self.tuple.src_port, self.tuple.dst_port) = (Port(0), Port(0));
        self.tuple.set_zone(0);
        (self.quoted_transport, self.counters, self.mtu) = (0, u32::MAX, 0);
        (self.tcp, self.kind, self.ports) = (TcpFlags(0), Kind::Segment, Ports::None);
        (self.from_inside, self.found) = (from_inside, Found::Nothing);
        self
    }

    /// Why a packet cannot be told from its neighbours by ports, if it cannot.
    #[inline(always)]
    pub fn lacks_ports(&self) -> Option<DropReason> {
        match (self.kind, self.ports) {
            (Kind::Stray, _) => Some(DropReason::OrphanFragment),
            (Kind::Error, Ports::None) => Some(DropReason::OrphanIcmpError),
            (_, Ports::None) => Some(DropReason::UnsupportedProtocol),
            _ => None,
        }
    }

    /// As far as can be told: UDP cannot say.
    #[inline(always)]
    pub fn starts_a_flow(&self) -> bool {
        self.tcp.opens() || (self.tuple.protocol == Protocol::UDP && self.kind != Kind::Error)
    }

    /// The acknowledgement that a TCP segment with a FIN calls for.
    #[inline(always)]
    pub fn past_its_fin(&self) -> u32 {
        let payload = (NETWORK + self.length).wrapping_sub(self.transport + self.tcp_header);
        self.sequence.wrapping_add(payload).wrapping_add(1)
    }

    #[inline(always)]
    pub fn is_icmp(&self) -> bool {
        self.tuple.protocol == if self.ipv6 { Protocol::ICMPV6 } else { Protocol::ICMP }
    }
}

/// All clear in a packet that has no TCP header, but for SCTP's opening and closing chunks.
#[derive(Clone, Copy)]
pub struct TcpFlags(pub u8);

impl TcpFlags {
    const FIN: u8 = 0x01;
    const SYN: u8 = 0x02;
    const RST: u8 = 0x04;
    const ACK: u8 = 0x10;
    const CONTROL: u8 = Self::FIN | Self::SYN | Self::RST | Self::ACK;

    #[inline(always)]
    pub fn opens(self) -> bool {
        self.0 & Self::CONTROL == Self::SYN
    }

    #[inline(always)]
    pub fn of_sctp_chunk(kind: u8) -> Self {
        // INIT; ABORT and SHUTDOWN COMPLETE.
        Self(match kind {
            1 => Self::SYN,
            6 | 14 => Self::RST,
            _ => 0,
        })
    }

    #[inline(always)]
    pub fn synchronizes(self) -> bool {
        self.0 & Self::SYN != 0
    }

    #[inline(always)]
    pub fn only_acknowledges(self) -> bool {
        self.0 & Self::CONTROL == Self::ACK
    }

    #[inline(always)]
    pub fn acknowledges(self) -> bool {
        self.0 & Self::ACK != 0
    }

    #[inline(always)]
    pub fn finishes(self) -> bool {
        self.0 & Self::FIN != 0
    }

    #[inline(always)]
    pub fn resets(self) -> bool {
        self.0 & Self::RST != 0
    }

    #[inline(always)]
    pub fn ends(self) -> bool {
        self.0 & (Self::FIN | Self::RST) != 0
    }
}

/// An index into a pair of IPv4 and IPv6. LLVM knows that a `bool` is 0 or 1, but the verifier
/// needs to see the mask.
#[inline(always)]
pub fn family(ipv6: bool) -> usize {
    core::hint::black_box(usize::from(ipv6)) & 1
}
