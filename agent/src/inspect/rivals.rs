//! Asks the segment who has some addresses, and collects every answer.

use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use anyhow::Result;
use etherparse::{ArpOperation, ArpPacket, EtherType, Icmpv6Type, SlicedPacket, TransportSlice};
use lodestone_inspect::Wire;

use crate::attract::frames;
use crate::host::Host;
use crate::host::packet_socket::{Receiver, Sender};

/// After each question, so that the segment gets no burst.
const PAUSE: Duration = Duration::from_millis(1);
const PATIENCE: Duration = Duration::from_millis(300);

pub fn ask(host: &Host, links: &[String], addresses: &[IpAddr]) -> Result<Wire> {
    let links: Vec<_> = host.links.values().filter(|link| links.contains(&link.name)).collect();
    let mut wire = Wire {
        mtu: links.iter().map(|link| (link.name.clone(), link.mtu)).collect(),
        ..Wire::default()
    };
    let sender = Sender::unhooked()?;
    let receivers = [Receiver::new(EtherType::ARP.0)?, Receiver::new(EtherType::IPV6.0)?];
    let mut listen = |time| {
        let (end, mut buffer) = (Instant::now() + time, [0; 256]);
        while Instant::now() < end {
            let mut is_quiet = true;
            for (receiver, read) in receivers.iter().zip([arp_reply, advertisement]) {
                let Some(arrival) = receiver.receive(&mut buffer) else { continue };
                is_quiet = false;
                let ip = read(&buffer[..arrival.length]).filter(|ip| addresses.contains(ip));
                if let Some(ip) = ip.filter(|_| links.iter().any(|link| link.index == arrival.link))
                {
                    wire.answers.entry(ip).or_default().insert(arrival.from.to_string());
                }
            }
            if is_quiet {
                std::thread::sleep(PAUSE);
            }
        }
    };
    for ip in addresses {
        links
            .iter()
            .try_for_each(|link| sender.send(link.index, &frames::question(*ip, link.mac)))?;
        listen(PAUSE);
    }
    listen(if addresses.is_empty() { Duration::ZERO } else { PATIENCE });
    Ok(wire)
}

fn arp_reply(packet: &[u8]) -> Option<IpAddr> {
    let arp = ArpPacket::from_slice(packet).ok()?.try_eth_ipv4().ok()?;
    (arp.operation == ArpOperation::REPLY).then(|| arp.sender_ipv4.into())
}

fn advertisement(packet: &[u8]) -> Option<IpAddr> {
    let TransportSlice::Icmpv6(icmp) = SlicedPacket::from_ip(packet).ok()?.transport? else {
        return None;
    };
    let target = Ipv6Addr::from(*icmp.payload().first_chunk::<16>()?);
    matches!(icmp.icmp_type(), Icmpv6Type::NeighborAdvertisement(_)).then_some(target.into())
}
