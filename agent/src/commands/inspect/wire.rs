//! Sends ARP and NDP requests for some addresses, and collects the MAC of everyone who answers.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use etherparse::EtherType;
use lodestone_inspect::Wire;

use crate::host::packet_socket::{Receiver, Sender};
use crate::host::{Host, neighbour};

/// The pause after each request, so that the segment gets no burst.
const PAUSE: Duration = Duration::from_millis(1);
const LAST_ANSWER_WITHIN: Duration = Duration::from_millis(300);

pub fn probe(host: &Host, links: &[String], addresses: &[IpAddr]) -> Result<Wire> {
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
            for (receiver, read) in
                receivers.iter().zip([neighbour::parse_arp_reply, neighbour::parse_advertisement])
            {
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
            .try_for_each(|link| sender.send(link.index, &neighbour::probe(*ip, link.mac)))?;
        listen(PAUSE);
    }
    listen(if addresses.is_empty() { Duration::ZERO } else { LAST_ANSWER_WITHIN });
    Ok(wire)
}
