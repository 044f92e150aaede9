//! Asking a link's gateway for a sign of life, by ARP or NDP, which no router filters.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV6, UdpSocket};

use etherparse::{ArpEthIpv4Packet, ArpOperation, ArpPacket, EtherType, PacketBuilder};
use lodestone_ebpf::Mac;
use socket2::{Domain, Protocol, Socket, Type};

use crate::host::packet_socket::{Arrival, BROADCAST, Receiver, Sender};
use crate::host::{Host, HostLink};

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
/// Bounds the work of one round on a segment that is full of ARP.
const MAX_READS: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Gateway {
    link: u32,
    ip: IpAddr,
    /// If the kernel knows it.
    mac: Option<Mac>,
    own_ip: Ipv4Addr,
    own_mac: Mac,
}

impl Gateway {
    pub fn is_among(&self, answers: &[(u32, IpAddr)]) -> bool {
        answers.contains(&(self.link, self.ip))
    }

    /// One of the link's routes, or else of those that classes have `named`.
    pub fn of(
        host: &Host,
        link: &HostLink,
        named: impl IntoIterator<Item = IpAddr>,
    ) -> Option<Self> {
        let own = link.addresses.iter().find_map(|network| match network.addr() {
            IpAddr::V4(own) => Some(own),
            IpAddr::V6(_) => None,
        });
        let all = link.gateways.iter().chain(&link.side_gateways).copied().chain(named);
        // Not every router answers ARP from no address (RFC 5227), so that comes last.
        let ip = all.min_by_key(|ip| ip.is_ipv4() && own.is_none())?;
        let (mac, own_ip) =
            (host.neighbours.get(&(link.index, ip)).copied(), own.unwrap_or(Ipv4Addr::UNSPECIFIED));
        Some(Self { link: link.index, ip, mac, own_ip, own_mac: link.mac })
    }
}

pub struct Witness {
    arp: Receiver,
    /// A raw ICMPv6 socket for each link, so that no pod can answer for a gateway.
    ndp: BTreeMap<u32, UdpSocket>,
}

impl Witness {
    pub fn new() -> io::Result<Self> {
        Ok(Self { arp: Receiver::new(EtherType::ARP.0)?, ndp: BTreeMap::new() })
    }

    pub fn ask(&mut self, sender: &Sender, gateway: &Gateway) -> io::Result<()> {
        let link = gateway.link;
        match gateway.ip {
            IpAddr::V4(ip) => {
                let question = ArpEthIpv4Packet {
                    operation: ArpOperation::REQUEST,
                    sender_mac: gateway.own_mac.octets(),
                    sender_ipv4: gateway.own_ip.octets(),
                    target_mac: [0; 6],
                    target_ipv4: ip.octets(),
                };
                let to = gateway.mac.map_or(BROADCAST, |mac| mac.octets());
                let mut frame = Vec::new();
                let builder =
                    PacketBuilder::ethernet2(question.sender_mac, to).arp(question.into());
                builder.write(&mut frame).map_err(io::Error::other)?;
                sender.send(link, &frame)
            }
            IpAddr::V6(ip) => {
                let socket = match self.ndp.entry(link) {
                    Entry::Occupied(open) => open.into_mut(),
                    Entry::Vacant(place) => place.insert(ndp_socket(link)?),
                };
                // The kernel fills in the checksum.
                let question = [&[SOLICITATION, 0, 0, 0, 0, 0, 0, 0][..], &ip.octets()].concat();
                socket.send_to(&question, SocketAddrV6::new(ip, 0, 0, link)).map(drop)
            }
        }
    }

    /// The links and addresses that have answered since the last call.
    pub fn answers(&self) -> Vec<(u32, IpAddr)> {
        let (mut buffer, mut answers) = ([0; 128], Vec::new());
        for _ in 0..MAX_READS {
            let Some(Arrival { link, length, .. }) = self.arp.receive(&mut buffer) else { break };
            let arp = ArpPacket::from_slice(&buffer[..length])
                .ok()
                .and_then(|arp| arp.try_eth_ipv4().ok());
            let reply = arp.filter(|arp| arp.operation == ArpOperation::REPLY);
            answers.extend(reply.map(|arp| (link, arp.sender_ipv4.into())));
        }
        for (link, socket) in &self.ndp {
            for _ in 0..MAX_READS {
                let Ok(length) = socket.recv(&mut buffer) else { break };
                let target = buffer[..length].get(8..).and_then(<[u8]>::first_chunk::<16>);
                answers.extend(
                    target.filter(|_| buffer[0] == ADVERTISEMENT).map(|ip| (*link, (*ip).into())),
                );
            }
        }
        answers
    }
}

fn ndp_socket(link: u32) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::IPV6, Type::RAW.nonblocking(), Some(Protocol::ICMPV6))?;
    socket.set_unicast_hops_v6(255)?;
    socket.bind_device_by_index_v6(link.try_into().ok())?;
    Ok(socket.into())
}
