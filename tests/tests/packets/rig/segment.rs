//! Several nodes on one Ethernet segment.

use std::net::SocketAddr;

use lodestone_ebpf::DropReason;

use super::{Node, Outcome};
use crate::build::{Packet, ends_of, node_mac};

/// Where a packet ended up on a segment of several nodes.
#[derive(Debug, PartialEq)]
pub struct Delivery {
    pub node: u8,
    pub pod: SocketAddr,
    /// How many times a node sent it on.
    pub hops: usize,
}

/// Hands `packet` from node to node by MAC, until one takes it in or drops it.
pub fn carry(nodes: &mut [Node], packet: &Packet) -> Result<Delivery, DropReason> {
    carry_past(nodes, None, packet)
}

/// Like [`carry`], but the node `bare` has no programs, and routes IPv4 back to the first node.
pub fn carry_past(
    nodes: &mut [Node],
    bare: Option<u8>,
    packet: &Packet,
) -> Result<Delivery, DropReason> {
    let mut frame = packet.bytes();
    let entrance = frame[..6].to_vec();
    for hops in 0..1000 {
        if bare.is_some_and(|bare| frame[..6] == node_mac(bare)) {
            frame.copy_within(..6, 6);
            frame[..6].copy_from_slice(&entrance);
            let (mut header, _) = etherparse::Ipv4Header::from_slice(&frame[14..]).unwrap();
            header.time_to_live = header.time_to_live.saturating_sub(1);
            header.write(&mut &mut frame[14..]).unwrap();
        }
        let node = nodes.iter_mut().find(|node| frame[..6] == node_mac(node.number)).unwrap();
        match node.receive(&frame) {
            Outcome::Passed(out) => {
                return Ok(Delivery { node: node.number, pod: ends_of(&out).1, hops });
            }
            Outcome::Turned(out) => frame = out,
            Outcome::Dropped(reason) => return Err(reason),
        }
    }
    panic!("{packet:?} is going round in circles");
}
