//! Asks by ARP and NDP who has some addresses, without making any neighbour learn a MAC for them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use etherparse::EtherType;
use lodestone_ebpf::Mac;

use super::neighbour;
use super::packet_socket::{Receiver, Sender};

/// The pause after each request, so that the segment gets no burst.
const PAUSE: Duration = Duration::from_millis(1);
/// Bounds the frames that are read after one pause.
const MAX_READS: usize = 256;

/// An address, and the link on which to ask for it.
pub type Target = (u32, IpAddr);
pub type Answers = BTreeMap<Target, BTreeSet<Mac>>;

/// While it exists, the kernel shows it every IPv6 packet, so keep it no longer than needed.
pub struct Prober {
    sender: Sender,
    arp: Receiver,
    ndp: Receiver,
    pub answers: Answers,
}

impl Prober {
    pub fn open() -> io::Result<Self> {
        let (arp, ndp) = (Receiver::new(EtherType::ARP.0)?, Receiver::of_advertisements()?);
        Ok(Self { sender: Sender::unhooked()?, arp, ndp, answers: Answers::new() })
    }

    /// `from` is the link's own MAC.
    pub fn ask(&mut self, (link, ip): Target, from: Mac) -> io::Result<()> {
        self.answers.entry((link, ip)).or_default();
        self.sender.send(link, &neighbour::probe(ip, from))?;
        self.listen_until(Instant::now() + PAUSE);
        Ok(())
    }

    pub fn listen_until(&mut self, end: Instant) {
        let mut buffer = [0; 256];
        let parsers = [neighbour::parse_arp_reply, neighbour::parse_advertisement];
        while Instant::now() < end {
            sleep(PAUSE);
            for (receiver, parse) in [&self.arp, &self.ndp].into_iter().zip(parsers) {
                for _ in 0..MAX_READS {
                    let Some(arrival) = receiver.receive(&mut buffer) else { break };
                    if let Some(ip) = parse(&buffer[..arrival.length])
                        && let Some(macs) = self.answers.get_mut(&(arrival.link, ip))
                    {
                        macs.insert(arrival.from);
                    }
                }
            }
        }
    }
}
