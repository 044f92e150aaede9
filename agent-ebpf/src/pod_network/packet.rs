//! Reading a packet's flow, and rewriting its IP header.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM};
use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;
use aya_ebpf::programs::TcContext;

use crate::pod::Address;

const IP: usize = 14;
const V4_CHECKSUM: usize = IP + 10;
const V4_MAPPED: u32 = 0xffff_u32.to_be();
const ICMP: u8 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;
const V6_FRAGMENT: u8 = 44;
const ICMPV6: u8 = 58;

/// The ports of fragmented datagrams, which only a first fragment has. Its ID stands in the key.
#[map]
static FRAGMENTS: LruHashMap<FiveTuple, [u16; 2]> = LruHashMap::with_max_entries(1024, 0);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct FiveTuple {
    pub src: Address,
    pub dst: Address,
    /// An echo has its ID for both. Other protocols than TCP and UDP have zeros.
    pub ports: [u16; 2],
    pub protocol: u32,
}

impl FiveTuple {
    #[inline(always)]
    pub fn reversed(&self) -> Self {
        Self { src: self.dst, dst: self.src, ports: [self.ports[1], self.ports[0]], ..*self }
    }

    /// Stands for every flow from this source and port.
    #[inline(always)]
    pub fn to_anywhere(self) -> Self {
        Self { dst: Address::default(), ports: [self.ports[0], 0], ..self }
    }
}

#[derive(Default)]
pub struct ParsedPacket {
    pub flow: FiveTuple,
    pub is_v6: bool,
    /// Whether it is TCP, UDP or an echo.
    pub has_ports: bool,
    /// Whether it is a SYN or an echo request.
    pub opens: bool,
    pub is_ndp: bool,
    /// The offset of a transport checksum that covers the addresses, or 0.
    checksum: usize,
}

impl ParsedPacket {
    /// `None` for all but IP.
    #[inline(always)]
    pub fn parse(ctx: &TcContext) -> Option<Self> {
        let mut packet = Self::default();
        let flow = &mut packet.flow;
        let (mut protocol, mut transport): (u8, _);
        let (mut id, mut offset, mut more) = ([0; 2], 0, false);
        match ctx.load::<[u8; 2]>(12).ok()? {
            [0x08, 0x00] => {
                let header: [u8; 10] = ctx.load(IP).ok()?;
                [flow.src, flow.dst] =
                    ctx.load::<[u32; 2]>(IP + 12).ok()?.map(|word| [0, 0, V4_MAPPED, word]);
                (protocol, transport) = (header[9], IP + usize::from(header[0] & 0xf) * 4);
                let field = u16::from_be_bytes([header[6], header[7]]);
                id[0] = u16::from_ne_bytes([header[4], header[5]]);
                (offset, more) = (field & 0x1fff, field & 0x2000 != 0);
            }
            [0x86, 0xdd] => {
                [flow.src, flow.dst] = ctx.load(IP + 8).ok()?;
                (packet.is_v6, protocol, transport) = (true, ctx.load(IP + 6).ok()?, IP + 40);
                if protocol == V6_FRAGMENT {
                    let header: [u16; 4] = ctx.load(transport).ok()?;
                    let field = u16::from_be(header[1]);
                    (protocol, transport) = (header[0].to_ne_bytes()[0], transport + 8);
                    (id, offset, more) = ([header[2], header[3]], field >> 3, field & 1 != 0);
                }
            }
            _ => return None,
        }
        flow.protocol = protocol.into();
        let datagram = FiveTuple { ports: id, ..*flow };
        if offset == 0 {
            packet.has_ports = packet.read_transport(ctx, protocol, transport).is_some();
            if more && packet.has_ports {
                let _ = FRAGMENTS.insert(&datagram, &packet.flow.ports, 0);
            }
        } else if let Some(ports) = copied!(FRAGMENTS, &datagram) {
            (packet.flow.ports, packet.has_ports) = (ports, true);
        }
        Some(packet)
    }

    #[inline(always)]
    fn read_transport(&mut self, ctx: &TcContext, protocol: u8, at: usize) -> Option<()> {
        const SYN: u8 = 0x02;
        const ACK: u8 = 0x10;
        let [first, second, id]: [u16; 3] = ctx.load(at).ok()?;
        let kind = first.to_ne_bytes()[0];
        self.is_ndp = protocol == ICMPV6 && matches!(kind, 133..=137);
        (self.flow.ports, self.checksum, self.opens) = match (protocol, kind) {
            (TCP, _) => {
                ([first, second], at + 16, ctx.load::<u8>(at + 13).ok()? & (SYN | ACK) == SYN)
            }
            (UDP, _) => ([first, second], at + 6, false),
            (ICMP, 0 | 8) => ([id; 2], 0, kind == 8),
            (ICMPV6, 128 | 129) => ([id; 2], at + 2, kind == 128),
            _ => return None,
        };
        Some(())
    }

    #[inline(always)]
    pub fn set_source(&mut self, ctx: &TcContext, new: Address) -> Option<()> {
        let old = core::mem::replace(&mut self.flow.src, new);
        self.rewrite(ctx, if self.is_v6 { IP + 8 } else { IP + 12 }, old, new)
    }

    #[inline(always)]
    pub fn set_destination(&mut self, ctx: &TcContext, new: Address) -> Option<()> {
        let old = core::mem::replace(&mut self.flow.dst, new);
        self.rewrite(ctx, if self.is_v6 { IP + 24 } else { IP + 16 }, old, new)
    }

    #[inline(always)]
    fn rewrite(&self, ctx: &TcContext, at: usize, old: Address, new: Address) -> Option<()> {
        if self.checksum != 0 {
            let optional = if self.flow.protocol == UDP.into() { BPF_F_MARK_MANGLED_0 } else { 0 };
            let flags = (optional | BPF_F_PSEUDO_HDR | 4).into();
            for (old, new) in old.into_iter().zip(new) {
                ctx.l4_csum_replace(self.checksum, old.into(), new.into(), flags).ok()?;
            }
        }
        if self.is_v6 {
            return ctx.store(at, &new, BPF_F_RECOMPUTE_CSUM.into()).ok();
        }
        ctx.l3_csum_replace(V4_CHECKSUM, old[3].into(), new[3].into(), 4).ok()?;
        ctx.store(at, &new[3], 0).ok()
    }

    /// Counts a hop as the stack would. `None` if the packet has none left.
    #[inline(always)]
    pub fn spend_a_hop(&self, ctx: &TcContext) -> Option<()> {
        let at = if self.is_v6 { IP + 7 } else { IP + 8 };
        let hops = ctx.load::<u8>(at).ok().filter(|hops| *hops > 1)?;
        if self.is_v6 {
            return ctx.store(at, &(hops - 1), BPF_F_RECOMPUTE_CSUM.into()).ok();
        }
        let word = |hops| u16::from_ne_bytes([hops, 0]).into();
        ctx.l3_csum_replace(V4_CHECKSUM, word(hops), word(hops - 1), 2).ok()?;
        ctx.store(at, &(hops - 1), 0).ok()
    }
}
