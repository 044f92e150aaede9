//! Packets as values, which a test builds, changes and turns into bytes.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    EtherType, Ethernet2Header, IcmpEchoHeader, Icmpv4Header, Icmpv4Type, Icmpv6Header, Icmpv6Type,
    IpFragOffset, IpNumber, Ipv4Header, Ipv6FragmentHeader, Ipv6Header, TcpHeader, UdpHeader,
    icmpv4,
};

pub type Mac = [u8; 6];
pub const ROUTER: Mac = [2, 0, 0, 0, 0, 0xfe];

pub const fn node_mac(node: u8) -> Mac {
    [2, 0, 0, 0, 0, node]
}

#[derive(Clone, Debug)]
pub enum Body {
    Tcp {
        flags: &'static str,
        sequence: u32,
        acknowledged: u32,
    },
    Udp {
        checksum: bool,
    },
    /// An ICMP echo. Its identifier is the requester's port.
    Echo {
        reply: bool,
    },
    /// An SCTP packet with one chunk of this type.
    Sctp(u8),
    TooBig(Box<Packet>),
    Raw(IpNumber),
}

#[derive(Clone, Debug)]
pub struct Packet {
    pub macs: (Mac, Mac),
    pub src: SocketAddr,
    pub dst: SocketAddr,
    pub ttl: u8,
    /// The traffic class, which holds DSCP and ECN.
    pub class: u8,
    pub body: Body,
    pub payload: Vec<u8>,
    pub mss: Option<u16>,
    /// Whether to add IPv4 options, or an IPv6 destination options header.
    pub options: bool,
    /// The part of the transport layer to send, as a fragment.
    pub fragment: Option<(usize, usize)>,
}

pub fn packet(src: SocketAddr, dst: SocketAddr, body: Body) -> Packet {
    let (macs, payload) = ((ROUTER, node_mac(1)), b"an odd length".to_vec());
    Packet {
        macs,
        src,
        dst,
        ttl: 60,
        class: 0,
        body,
        payload,
        mss: None,
        options: false,
        fragment: None,
    }
}

/// `flags` has the letters that tcpdump prints, with `.` for ACK.
pub fn tcp(src: SocketAddr, dst: SocketAddr, flags: &'static str) -> Packet {
    packet(src, dst, Body::Tcp { flags, sequence: 5_000_000, acknowledged: 5_000_001 })
}

pub fn udp(src: SocketAddr, dst: SocketAddr) -> Packet {
    packet(src, dst, Body::Udp { checksum: true })
}

/// The ICMP "packet too big" error that `reporter` sends about `quoted`.
pub fn too_big(reporter: IpAddr, quoted: Packet) -> Packet {
    let dst = quoted.src;
    packet((reporter, 0).into(), dst, Body::TooBig(Box::new(quoted)))
}

impl Packet {
    pub fn macs(self, src: Mac, dst: Mac) -> Self {
        Self { macs: (src, dst), ..self }
    }

    pub fn ttl(self, ttl: u8) -> Self {
        Self { ttl, ..self }
    }

    pub fn src(self, src: SocketAddr) -> Self {
        Self { src, ..self }
    }

    pub fn dst(self, dst: SocketAddr) -> Self {
        Self { dst, ..self }
    }

    /// Gives the packet the MACs with which it leaves node1 for the router.
    pub fn outbound(self) -> Self {
        self.macs(node_mac(1), ROUTER)
    }

    pub fn bytes(&self) -> Vec<u8> {
        let ether_type = if self.src.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 };
        let ethernet =
            Ethernet2Header { source: self.macs.0, destination: self.macs.1, ether_type };
        [ethernet.to_bytes().to_vec(), self.network()].concat()
    }

    pub fn network(&self) -> Vec<u8> {
        let (mut protocol, whole) = self.transport();
        let (start, end) = self.fragment.unwrap_or((0, whole.len()));
        let (mut payload, more) = (whole[start..end.min(whole.len())].to_vec(), end < whole.len());
        let offset = IpFragOffset::try_new(start as u16 / 8).unwrap();
        let header = match (self.src.ip(), self.dst.ip()) {
            (IpAddr::V4(src), IpAddr::V4(dst)) => {
                let mut ip =
                    Ipv4Header::new(0, self.ttl, protocol, src.octets(), dst.octets()).unwrap();
                if self.options {
                    ip.options = [1; 8].into();
                }
                (ip.identification, ip.dont_fragment) = (77, false);
                (ip.fragment_offset, ip.more_fragments) = (offset, more);
                (ip.dscp, ip.ecn) =
                    ((self.class >> 2).try_into().unwrap(), (self.class & 3).try_into().unwrap());
                ip.set_payload_len(payload.len()).unwrap();
                ip.header_checksum = ip.calc_header_checksum();
                ip.to_bytes().to_vec()
            }
            (IpAddr::V6(src), IpAddr::V6(dst)) => {
                if self.fragment.is_some() {
                    payload.splice(
                        ..0,
                        Ipv6FragmentHeader::new(protocol, offset, more, 77).to_bytes(),
                    );
                    protocol = IpNumber::IPV6_FRAGMENTATION_HEADER;
                }
                if self.options {
                    payload.splice(..0, [protocol.0, 0, 1, 4, 0, 0, 0, 0]);
                    protocol = IpNumber::IPV6_DESTINATION_OPTIONS;
                }
                let ip = Ipv6Header {
                    payload_length: payload.len() as u16,
                    traffic_class: self.class,
                    next_header: protocol,
                    hop_limit: self.ttl,
                    source: src.octets(),
                    destination: dst.octets(),
                    ..Ipv6Header::default()
                };
                ip.to_bytes().to_vec()
            }
            _ => panic!("mixed families"),
        };
        [header, payload].concat()
    }

    fn transport(&self) -> (IpNumber, Vec<u8>) {
        let (src_port, dst_port, payload) = (self.src.port(), self.dst.port(), &self.payload[..]);
        let addresses = (self.src.ip(), self.dst.ip());
        macro_rules! checksum {
            ($header:expr) => {
                match addresses {
                    (IpAddr::V4(a), IpAddr::V4(b)) => {
                        $header.calc_checksum_ipv4_raw(a.octets(), b.octets(), payload)
                    }
                    (a, b) => $header.calc_checksum_ipv6_raw(v6(a), v6(b), payload),
                }
                .unwrap()
            };
        }
        match &self.body {
            Body::Tcp { flags, sequence, acknowledged } => {
                let mut tcp = TcpHeader::new(src_port, dst_port, *sequence, 1000);
                [tcp.syn, tcp.ack, tcp.fin, tcp.rst] =
                    ['S', '.', 'F', 'R'].map(|f| flags.contains(f));
                tcp.acknowledgment_number = *acknowledged;
                tcp.set_options(
                    self.mss.map(etherparse::TcpOptionElement::MaximumSegmentSize).as_slice(),
                )
                .unwrap();
                tcp.checksum = checksum!(tcp);
                (IpNumber::TCP, [&tcp.to_bytes()[..], payload].concat())
            }
            Body::Udp { checksum } => {
                let mut udp =
                    UdpHeader::without_ipv4_checksum(src_port, dst_port, payload.len()).unwrap();
                udp.checksum = if *checksum { checksum!(udp) } else { 0 };
                (IpNumber::UDP, [&udp.to_bytes()[..], payload].concat())
            }
            Body::Echo { reply } => {
                let echo = IcmpEchoHeader { id: if *reply { dst_port } else { src_port }, seq: 9 };
                match reply {
                    false => self.icmp(
                        Icmpv4Type::EchoRequest(echo),
                        Icmpv6Type::EchoRequest(echo),
                        payload,
                    ),
                    true => {
                        self.icmp(Icmpv4Type::EchoReply(echo), Icmpv6Type::EchoReply(echo), payload)
                    }
                }
            }
            Body::TooBig(quoted) => {
                let v4 = icmpv4::DestUnreachableHeader::FragmentationNeeded { next_hop_mtu: 1280 };
                let v6 = Icmpv6Type::PacketTooBig { mtu: 1280 };
                self.icmp(Icmpv4Type::DestinationUnreachable(v4), v6, &quoted.network())
            }
            Body::Sctp(chunk) => {
                let ports = [src_port, dst_port].map(u16::to_be_bytes).concat();
                let mut sctp = [&ports, &[9, 9, 9, 9, 0, 0, 0, 0, *chunk][..], payload].concat();
                let crc = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI).checksum(&sctp);
                sctp[8..12].copy_from_slice(&crc.to_le_bytes());
                (IpNumber::SCTP, sctp)
            }
            Body::Raw(protocol) => (*protocol, payload.to_vec()),
        }
    }

    fn icmp(&self, for_v4: Icmpv4Type, for_v6: Icmpv6Type, payload: &[u8]) -> (IpNumber, Vec<u8>) {
        if self.src.is_ipv4() {
            let header = Icmpv4Header::with_checksum(for_v4, payload).to_bytes();
            return (IpNumber::ICMP, [&header[..], payload].concat());
        }
        let header =
            Icmpv6Header::with_checksum(for_v6, v6(self.src.ip()), v6(self.dst.ip()), payload);
        (IpNumber::IPV6_ICMP, [&header.unwrap().to_bytes()[..], payload].concat())
    }
}

pub fn v6(ip: IpAddr) -> [u8; 16] {
    let IpAddr::V6(ip) = ip else { panic!("{ip} is not IPv6") };
    ip.octets()
}

/// The source and destination of a TCP or UDP frame.
pub fn ends_of(frame: &[u8]) -> (SocketAddr, SocketAddr) {
    use etherparse::{NetSlice, SlicedPacket, TransportSlice};
    let sliced = SlicedPacket::from_ethernet(frame).unwrap();
    let (src, dst): (IpAddr, IpAddr) = match sliced.net.unwrap() {
        NetSlice::Ipv4(ip) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into())
        }
        NetSlice::Ipv6(ip) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into())
        }
        NetSlice::Arp(_) => panic!("not IP"),
    };
    let (src_port, dst_port) = match sliced.transport.unwrap() {
        TransportSlice::Tcp(tcp) => (tcp.source_port(), tcp.destination_port()),
        TransportSlice::Udp(udp) => (udp.source_port(), udp.destination_port()),
        other => panic!("no ports in {other:?}"),
    };
    ((src, src_port).into(), (dst, dst_port).into())
}
