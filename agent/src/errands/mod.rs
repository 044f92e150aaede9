//! The slow path: refusals, ICMP errors, fragmenting, and fragments that came too early.

mod answer;
mod held;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use etherparse::{EtherType, Ethernet2Header};
use lodestone_ebpf::{DropReason, PUNT_ETHER_TYPE, Punt};
use socket2::{Domain, Protocol, Socket, Type};

use self::held::Held;
use crate::host::packet_socket::{Arrival, Receiver, Sender};
use crate::metrics::Status;

struct Errands {
    receiver: Receiver,
    sender: Sender,
    /// For whole IP packets, which the kernel routes: IPv4, then IPv6 if the node has it.
    routed: [io::Result<Socket>; 2],
    held: Held,
    status: Arc<Status>,
}

pub fn start(status: Arc<Status>) -> Result<()> {
    let raw = |domain| {
        Socket::new(domain, Type::RAW.nonblocking(), Some(Protocol::from(libc::IPPROTO_RAW)))
    };
    let mut errands = Errands {
        receiver: Receiver::new(PUNT_ETHER_TYPE)?,
        sender: Sender::new()?,
        routed: [Domain::IPV4, Domain::IPV6].map(raw),
        held: Held::default(),
        status,
    };
    let thread = std::thread::Builder::new().name("errands".into());
    thread.spawn(move || errands.run()).map(drop).context("cannot start a thread")
}

impl Errands {
    fn run(&mut self) {
        let mut buffer = vec![0; 1 << 16];
        loop {
            self.receiver.wait(
                self.held.next_due().map(|due| due.saturating_duration_since(Instant::now())),
            );
            if let Some(arrival) = self.receiver.receive(&mut buffer) {
                self.handle(&arrival, &buffer[..arrival.length]);
            }
            while let Some((link, packet)) = self.held.take_due(Instant::now()) {
                self.try_again(link, &packet);
            }
        }
    }

    fn handle(&mut self, arrival: &Arrival, packet: &[u8]) -> Option<()> {
        let errand: Punt = bytemuck::must_cast(arrival.from);
        let reason = *DropReason::ALL.get(usize::from(errand.reason))?;
        let (src, dst) = answer::ends(packet)?;
        // Anyone can send this Ethernet type. Only the programs' own is worth acting on.
        if !reason.is_punted() || !self.status.is_ours(arrival.link, [src, dst]) {
            return None;
        }
        let mended = match reason {
            DropReason::OrphanFragment => self.held.hold(arrival.link, packet, Instant::now()),
            DropReason::TooBig => answer::fragments(packet, errand.mtu)
                .inspect(|pieces| {
                    pieces.iter().for_each(|piece| self.try_again(arrival.link, piece))
                })
                .is_some(),
            _ => false,
        };
        if mended {
            return None;
        }
        if reason.is_recoverable() {
            self.status.count_drop(reason);
        }
        let refusal = answer::refusal(reason, errand.mtu, packet)?;
        let socket = self.routed[usize::from(src.is_ipv6())].as_ref().ok()?;
        socket.send_to(&refusal, &SocketAddr::new(src, 0).into()).ok().map(drop)
    }

    /// The link's egress program takes it as it takes any packet of a public address.
    fn try_again(&self, link: u32, packet: &[u8]) {
        let is_ipv4 = packet.first().is_some_and(|first| first >> 4 == 4);
        let ether_type = if is_ipv4 { EtherType::IPV4 } else { EtherType::IPV6 };
        let header = Ethernet2Header { ether_type, ..Ethernet2Header::default() };
        if let Err(error) = self.sender.send(link, &[&header.to_bytes(), packet].concat()) {
            tracing::debug!("cannot send a fragment again: {error}");
        }
    }
}
