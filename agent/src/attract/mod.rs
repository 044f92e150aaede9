//! Telling the segment where an address is. The programs answer when it asks.

pub mod frames;
mod groups;
mod schedule;

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lodestone_ebpf::{Ip, Mac};

use self::groups::Groups;
use self::schedule::Schedule;
use crate::host::packet_socket::Sender;

/// A burst can fill the link's queue. This is how long, and how often, one burst waits for room.
const PAUSE: Duration = Duration::from_micros(500);
const MAX_PAUSES: u32 = 100;

/// Where an address is attracted.
#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    pub link: u32,
    pub mac: Mac,
}

pub struct Announcer {
    socket: Sender,
    places: HashMap<Ip, Place>,
    schedule: Schedule,
    groups: Groups,
    /// Joining is slow, and no takeover should wait for it. Each is an address, a link, and whether to join.
    memberships: Vec<(Ip, u32, bool)>,
}

impl Announcer {
    pub fn new() -> Result<Self> {
        let socket =
            Sender::new().context("cannot open a packet socket; that takes CAP_NET_RAW")?;
        let (places, schedule, groups, memberships) = Default::default();
        Ok(Self { socket, places, schedule, groups, memberships })
    }

    pub fn set(&mut self, ip: Ip, place: Option<Place>, now: Instant) {
        if self.places.get(&ip) == place.as_ref() {
            return;
        }
        if let Some(old) = self.places.remove(&ip) {
            self.memberships.push((ip, old.link, false));
            self.schedule.stop(ip);
        }
        if let Some(place) = place {
            self.places.insert(ip, place);
            self.memberships.push((ip, place.link, true));
            self.schedule.start(ip, now);
        }
    }

    pub fn repeat_all(&mut self, now: Instant) {
        self.places.keys().for_each(|ip| self.schedule.start(*ip, now));
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.schedule.next_due()
    }

    pub fn send_due(&mut self, now: Instant) {
        let mut pauses = 0..MAX_PAUSES;
        while let Some(ip) = self.schedule.take_due(now) {
            let Some(place) = self.places.get(&ip) else { continue };
            for frame in frames::announcements(IpAddr::from(ip), place.mac) {
                while let Err(error) = self.socket.send(place.link, &frame) {
                    if error.raw_os_error() != Some(libc::ENOBUFS) || pauses.next().is_none() {
                        // The schedule sends it again.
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
