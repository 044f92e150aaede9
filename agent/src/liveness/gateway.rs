//! Probes a link's gateway by ARP or NDP, which no router filters. An answer shows that this node's
//! own link works, and so that a silent peer is the one at fault.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV6, UdpSocket};

use etherparse::EtherType;
use lodestone_ebpf::Mac;
use socket2::{Domain, Protocol, Socket, Type};

use crate::host::packet_socket::{Arrival, BROADCAST, Receiver, Sender};
use crate::host::{Host, HostLink, neighbour};

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
/// Bounds the work of one round on a segment that is full of ARP.
const MAX_READS: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Gateway {
    link: u32,
    ip: IpAddr,
    /// The gateway's MAC, if the kernel knows it. Otherwise probes are broadcast.
    mac: Option<Mac>,
    own_ip: Ipv4Addr,
    own_mac: Mac,
}

impl Gateway {
    pub fn is_among(&self, answers: &[(u32, IpAddr)]) -> bool {
        answers.contains(&(self.link, self.ip))
    }

    /// Picks a gateway from the link's routes, or else from those that classes have `named`.
    pub fn of(
        host: &Host,
        link: &HostLink,
        named: impl IntoIterator<Item = IpAddr>,
    ) -> Option<Self> {
        let own = link.addresses.iter().find_map(|network| match network.addr() {
            IpAddr::V4(own) => Some(own),
            IpAddr::V6(_) => None,
        });
        let all = link.all_gateways().chain(named);
        // IPv4 is the last choice on a link with no IPv4 address, as some routers ignore ARP probes
        // from 0.0.0.0 (RFC 5227).
        let ip = all.min_by_key(|ip| ip.is_ipv4() && own.is_none())?;
        let (mac, own_ip) =
            (host.neighbours.get(&(link.index, ip)).copied(), own.unwrap_or(Ipv4Addr::UNSPECIFIED));
        Some(Self { link: link.index, ip, mac, own_ip, own_mac: link.mac })
    }
}

pub struct GatewayProber {
    arp: Receiver,
    /// A raw ICMPv6 socket for each link, so that no pod can answer for a gateway.
    ndp: BTreeMap<u32, UdpSocket>,
}

impl GatewayProber {
    pub fn new() -> io::Result<Self> {
        Ok(Self { arp: Receiver::new(EtherType::ARP.0)?, ndp: BTreeMap::new() })
    }

    pub fn probe(&mut self, sender: &Sender, gateway: &Gateway) -> io::Result<()> {
        let link = gateway.link;
        match gateway.ip {
            IpAddr::V4(ip) => {
                let to = gateway.mac.map_or(BROADCAST, |mac| mac.octets());
                let own = (gateway.own_ip, gateway.own_mac);
                sender.send(link, &neighbour::arp_request(own, ip, to))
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
            answers.extend(neighbour::parse_arp_reply(&buffer[..length]).map(|ip| (link, ip)));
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
