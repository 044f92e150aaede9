//! The slow path, for packets that the programs punt to the agent. It sends TCP resets and ICMP
//! errors, fragments what is too big, and holds fragments that arrive before their first.

mod early_fragments;
mod packets;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use etherparse::{EtherType, Ethernet2Header};
use lodestone_ebpf::{DropReason, PUNT_ETHER_TYPE, Punt};
use socket2::{Domain, Protocol, Socket, Type};

use self::early_fragments::EarlyFragments;
use crate::host::packet_socket::{Arrival, Receiver, Sender};
use crate::status::Status;

struct SlowPath {
    receiver: Receiver,
    sender: Sender,
    /// Raw sockets, whose packets the kernel routes: IPv4, then IPv6 if the node has it.
    routed: [io::Result<Socket>; 2],
    early: EarlyFragments,
    status: Arc<Status>,
}

pub fn start(status: Arc<Status>) -> Result<()> {
    let raw = |domain| {
        Socket::new(domain, Type::RAW.nonblocking(), Some(Protocol::from(libc::IPPROTO_RAW)))
    };
    let mut slow_path = SlowPath {
        receiver: Receiver::new(PUNT_ETHER_TYPE)?,
        sender: Sender::new()?,
        routed: [Domain::IPV4, Domain::IPV6].map(raw),
        early: EarlyFragments::default(),
        status,
    };
    let thread = std::thread::Builder::new().name("slow-path".into());
    thread.spawn(move || slow_path.run()).map(drop).context("cannot start a thread")
}

impl SlowPath {
    fn run(&mut self) {
        let mut buffer = vec![0; 1 << 16];
        loop {
            self.receiver.wait(
                self.early.next_due().map(|due| due.saturating_duration_since(Instant::now())),
            );
            if let Some(arrival) = self.receiver.receive(&mut buffer) {
                self.handle(&arrival, &buffer[..arrival.length]);
            }
            while let Some((link, packet)) = self.early.take_due(Instant::now()) {
                self.reinject(link, &packet);
            }
        }
    }

    fn handle(&mut self, arrival: &Arrival, packet: &[u8]) -> Option<()> {
        let punt: Punt = bytemuck::must_cast(arrival.from);
        let reason = *DropReason::ALL.get(usize::from(punt.reason))?;
        let (src, dst) = packets::ends(packet)?;
        // Anyone can send a frame of this Ethernet type, so it must look like one that we punted.
        if !reason.is_punted() || !self.status.is_ours(arrival.link, [src, dst]) {
            return None;
        }
        let is_recovered = match reason {
            DropReason::OrphanFragment => self.early.hold(arrival.link, packet, Instant::now()),
            DropReason::TooBig => packets::fragments(packet, punt.mtu)
                .inspect(|pieces| {
                    pieces.iter().for_each(|piece| self.reinject(arrival.link, piece))
                })
                .is_some(),
            _ => false,
        };
        if is_recovered {
            return None;
        }
        if reason.is_recoverable() {
            self.status.count_drops(reason, 1);
        }
        let refusal = packets::refusal(reason, punt.mtu, packet)?;
        let socket = self.routed[usize::from(src.is_ipv6())].as_ref().ok()?;
        socket.send_to(&refusal, &SocketAddr::new(src, 0).into()).ok().map(drop)
    }

    /// Sends the packet to the link's egress program, which handles it as it does any packet of a
    /// public address.
    fn reinject(&self, link: u32, packet: &[u8]) {
        let is_ipv4 = packet.first().is_some_and(|first| first >> 4 == 4);
        let ether_type = if is_ipv4 { EtherType::IPV4 } else { EtherType::IPV6 };
        let header = Ethernet2Header { ether_type, ..Ethernet2Header::default() };
        if let Err(error) = self.sender.send(link, &[&header.to_bytes(), packet].concat()) {
            tracing::debug!("cannot send a fragment again: {error}");
        }
    }
}
