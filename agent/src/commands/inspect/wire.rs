//! Sends ARP and NDP requests for some addresses, and collects the MAC of everyone who answers.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use lodestone_ebpf::Mac;
use lodestone_inspect::Wire;

use crate::host::Host;
use crate::host::prober::Prober;

const LAST_ANSWER_WITHIN: Duration = Duration::from_millis(300);

pub fn probe(host: &Host, links: &[String], addresses: &[IpAddr]) -> Result<Wire> {
    let links: Vec<_> = host.links.values().filter(|link| links.contains(&link.name)).collect();
    let mut wire = Wire {
        mtu: links.iter().map(|link| (link.name.clone(), link.mtu)).collect(),
        ..Wire::default()
    };
    let mut prober = Prober::open()?;
    for ip in addresses {
        links.iter().try_for_each(|link| prober.ask((link.index, *ip), link.mac))?;
    }
    if !addresses.is_empty() {
        prober.listen_until(Instant::now() + LAST_ANSWER_WITHIN);
    }
    for ((_, ip), macs) in prober.answers.iter().filter(|(_, macs)| !macs.is_empty()) {
        wire.answers.entry(*ip).or_default().extend(macs.iter().map(Mac::to_string));
    }
    Ok(wire)
}
