//! Announcing addresses by gratuitous ARP and NDP. The eBPF programs answer ordinary requests.

mod groups;
mod schedule;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lodestone_ebpf::{Ip, Mac};

use self::groups::Groups;
use self::schedule::Schedule;
use crate::host::neighbour;
use crate::host::packet_socket::Sender;

/// A burst can fill the link's queue. It then waits this long for room, up to `MAX_PAUSES` times.
const PAUSE: Duration = Duration::from_micros(500);
const MAX_PAUSES: u32 = 100;

/// The link on which this node attracts an address.
#[derive(Clone, Copy, PartialEq)]
pub struct AnnouncingLink {
    pub link: u32,
    pub mac: Mac,
}

pub struct Announcer {
    socket: Sender,
    links: BTreeMap<Ip, AnnouncingLink>,
    schedule: Schedule,
    groups: Groups,
    /// Multicast changes to make later, as an address, a link and whether to join. Joining is slow,
    /// and a takeover must not wait for it.
    memberships: Vec<(Ip, u32, bool)>,
}

impl Announcer {
    pub fn new() -> Result<Self> {
        let socket =
            Sender::new().context("cannot open a packet socket; that takes CAP_NET_RAW")?;
        let (links, schedule, groups, memberships) = Default::default();
        Ok(Self { socket, links, schedule, groups, memberships })
    }

    pub fn attracted(&self) -> &BTreeMap<Ip, AnnouncingLink> {
        &self.links
    }

    pub fn set(&mut self, ip: Ip, on: Option<AnnouncingLink>, now: Instant) {
        if self.links.get(&ip) == on.as_ref() {
            return;
        }
        if let Some(old) = self.links.remove(&ip) {
            self.memberships.push((ip, old.link, false));
            self.schedule.stop(ip);
        }
        if let Some(on) = on {
            self.links.insert(ip, on);
            self.memberships.push((ip, on.link, true));
            self.schedule.start(ip, now);
        }
    }

    pub fn repeat_all(&mut self, now: Instant) {
        self.links.keys().for_each(|ip| self.schedule.start(*ip, now));
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.schedule.next_due()
    }

    pub fn send_due(&mut self, now: Instant) {
        let mut pauses = 0..MAX_PAUSES;
        while let Some(ip) = self.schedule.take_due(now) {
            let Some(on) = self.links.get(&ip) else { continue };
            for frame in neighbour::announcements(IpAddr::from(ip), on.mac) {
                while let Err(error) = self.socket.send(on.link, &frame) {
                    if error.raw_os_error() != Some(libc::ENOBUFS) || pauses.next().is_none() {
                        // The schedule repeats the announcement later.
                        tracing::debug!(address = ?ip, "cannot announce: {error}");
                        break;
                    }
                    std::thread::sleep(PAUSE);
                }
            }
        }
    }

    pub fn update_groups(&mut self) {
        for (ip, link, joins) in self.memberships.drain(..) {
            if joins {
                self.groups.join(ip.into(), link)
            } else {
                self.groups.leave(ip.into(), link)
            }
        }
    }
}
