//! What the stages know about the packet that they are working on.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use lodestone_ebpf::{
    BUCKETS_PER_PAGE, DropReason, Endpoint, Flow, FrontendKey, Ip, NodeSlot, Port, Protocol,
    SourceList, Tuple,
};

use super::frame::IP_HEADER;
use super::tcp::TcpFlags;
use crate::maps::borrow_mut;
use crate::verifier;

#[derive(Clone, Copy, PartialEq)]
pub enum PacketKind {
    /// It has its own transport header: it is whole, or the first fragment.
    Headers,
    /// A later fragment. Its tuple has the ports of the first.
    LaterFragment,
    /// A later fragment whose first has not been seen.
    OrphanFragment,
    /// Its tuple is that of a reply to the packet that it quotes.
    IcmpError,
}

/// What stands for ports in the packet, or in the one that an ICMP error quotes.
#[derive(Clone, Copy, PartialEq)]
pub enum Ports {
    None,
    Pair,
    /// The identifier is the source port, and the destination port is [`ECHO_PORT`].
    EchoRequest,
    /// The identifier is the destination port, and the source port is [`ECHO_PORT`].
    EchoReply,
}

pub const ECHO_PORT: Port = Port::new(7);

/// What the look-up of the destination port has found, and so how much of [`Packet::bucket`] is set.
#[derive(Clone, Copy, PartialEq)]
pub enum FrontendMatch {
    Nothing,
    /// A port block of an outbound identity. Only the owner is set.
    Block,
    Bucket,
}

/// The parsed packet, and what the stages have decided so far.
///
/// It lives in a per-CPU map, as all of a program's calls together have only 512 bytes of stack.
pub struct Packet {
    pub tuple: Tuple,
    /// The tuple after translation.
    pub to: Tuple,
    /// The offset of the transport header.
    pub transport: u32,
    /// The offset of the transport header that an ICMP error quotes, or 0 if it quotes none.
    pub quoted_transport: u32,
    /// The length from the IP header on.
    pub length: u32,
    pub sequence: u32,
    pub acknowledged: u32,
    /// The length of the TCP header.
    pub tcp_header: u32,
    /// The index of the public address's counters, or [`Self::NO_COUNTERS`].
    pub counters: u32,
    /// The link that the [`Verdict`](super::Verdict) hands the packet to.
    pub target_link: u32,
    /// The node that the packet is steered to.
    pub target_node: NodeSlot,
    /// For a packet that is too big, the size that would fit.
    pub mtu: u16,
    pub tcp: TcpFlags,
    pub kind: PacketKind,
    pub ports: Ports,
    /// The TTL that the packet arrived with.
    pub ttl: u8,
    /// The TTL that it is steered with.
    pub steered_ttl: u8,
    pub ipv6: bool,
    /// Whether it is from this node or one of its pods.
    pub from_inside: bool,
    pub matched: FrontendMatch,

    // These fields keep what the last packet left in them, until a stage fills them in.
    pub bucket: Bucket,
    /// The endpoint that has been chosen for a new flow.
    pub pod: Endpoint,
    /// The entry that is about to be written to a flow table.
    pub new_entry: Flow,
    /// The key under which the replies of a new flow will arrive.
    pub reply_key: Tuple,
    /// The flow's key in `OFFLOADS`.
    pub offload_key: Tuple,
    /// The next hop of [`Verdict::SendByGateway`](super::Verdict::SendByGateway).
    pub gateway: Ip,

    /// Keeps other modules from making a `Packet` outside the map.
    _in_map: (),
}

/// The hash bucket that a packet falls in.
pub struct Bucket {
    /// The key of the bucket's page.
    pub key: FrontendKey,
    pub hash: u64,

    // These fields are copied from the page, which `Frontend` describes.
    pub owner: NodeSlot,
    pub keeps_local: u8,
    pub is_delegated: u8,
    pub sources: SourceList,
    pub local_set: u32,
    pub local_ready: u32,
    pub affinity_seconds: u32,

    /// Whether this node has lately sent a packet of this flow down the daisy chain.
    pub was_chained: bool,
    /// Whether the client has affinity to a pod on another node.
    pub client_is_elsewhere: bool,
    /// Whether no node has a ready pod, so that the one that was ready last must take the flow.
    pub is_last_resort: bool,
}

impl Bucket {
    #[inline(always)]
    pub fn index(&self) -> usize {
        self.hash as usize % BUCKETS_PER_PAGE
    }
}

const CURRENT: u32 = 0;
const SPARE: u32 = 1;

/// All zeros are a valid `Packet`, and only the programs write this map.
#[map]
static PACKETS: PerCpuArray<Packet> = PerCpuArray::with_max_entries(2, 0);

impl Packet {
    pub const NO_COUNTERS: u32 = u32::MAX;

    /// This CPU's record, as it stands. One program runs on a CPU at a time.
    ///
    /// # Safety
    /// While the result is in use, no other reference to the record may be. So an entry point calls
    /// this once, and passes the result down.
    #[inline(always)]
    pub unsafe fn current<'a>() -> Option<&'a mut Self> {
        // SAFETY: the caller vouches for it.
        unsafe { borrow_mut(PACKETS.get_ptr_mut(CURRENT)) }
    }

    /// The same record, for a function that can be passed only numbers.
    ///
    /// # Safety
    /// The function's caller must have [exposed](verifier::expose) a reference that outlasts the call.
    #[inline(always)]
    pub unsafe fn exposed<'a>() -> Option<&'a Self> {
        // SAFETY: the caller's reference keeps anyone from writing the record.
        PACKETS.get_ptr(CURRENT).map(|packet| unsafe { &*packet })
    }

    /// A second record, for the other IP header of an ICMP error.
    ///
    /// # Safety
    /// No earlier result may be in use, and [`Self::looked_up`] must not be called on this one.
    #[inline(always)]
    pub(super) unsafe fn spare<'a>() -> Option<&'a mut Self> {
        // SAFETY: the caller vouches for it.
        unsafe { borrow_mut(PACKETS.get_ptr_mut(SPARE)) }.map(|packet| packet.reset(false))
    }

    /// This record, as found in its map. Linux 6.1 takes a map's key from such a pointer, but not
    /// from the argument of a function that is [`verified_once`].
    #[inline(always)]
    pub fn looked_up(&mut self) -> Option<&mut Self> {
        verifier::expose(&raw mut *self);
        // SAFETY: `self` is the current record, and the result borrows it.
        unsafe { Self::current() }
    }

    /// Clears what parsing the IP header does not overwrite.
    #[inline(always)]
    pub fn reset(&mut self, from_inside: bool) -> &mut Self {
        (self.tuple.src_port, self.tuple.dst_port) = (Port(0), Port(0));
        self.tuple.set_zone(0);
        (self.quoted_transport, self.counters, self.mtu) = (0, Self::NO_COUNTERS, 0);
        (self.tcp, self.kind, self.ports) = (TcpFlags(0), PacketKind::Headers, Ports::None);
        (self.from_inside, self.matched) = (from_inside, FrontendMatch::Nothing);
        self
    }

    /// Whether a stage has found the public address that the packet belongs to.
    #[inline(always)]
    pub fn has_public_address(&self) -> bool {
        self.counters != Self::NO_COUNTERS
    }

    /// The reason to drop a packet that has no ports to find its flow by.
    #[inline(always)]
    pub fn lacks_ports(&self) -> Option<DropReason> {
        match (self.kind, self.ports) {
            (PacketKind::OrphanFragment, _) => Some(DropReason::OrphanFragment),
            (PacketKind::IcmpError, Ports::None) => Some(DropReason::OrphanIcmpError),
            (_, Ports::None) => Some(DropReason::UnsupportedProtocol),
            _ => None,
        }
    }

    /// Whether the packet may be the first of its flow, as any UDP datagram may.
    #[inline(always)]
    pub fn starts_a_flow(&self) -> bool {
        self.tcp.opens()
            || (self.tuple.protocol == Protocol::UDP && self.kind != PacketKind::IcmpError)
    }

    /// The acknowledgement that a TCP segment with a FIN calls for.
    #[inline(always)]
    pub fn past_its_fin(&self) -> u32 {
        let payload = (IP_HEADER + self.length).wrapping_sub(self.transport + self.tcp_header);
        self.sequence.wrapping_add(payload).wrapping_add(1)
    }

    #[inline(always)]
    pub fn is_icmp(&self) -> bool {
        self.tuple.protocol == if self.ipv6 { Protocol::ICMPV6 } else { Protocol::ICMP }
    }
}
