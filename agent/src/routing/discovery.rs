//! Finds the router on an unnumbered link. Each end learns the other's link-local address from its
//! router advertisements (RFC 4861).

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use super::sockets::SessionEnds;
use crate::host::neighbour::{ALL_NODES, SOURCE_MAC_OPTION};

const ALL_ROUTERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2);

const SOLICITATION: [u8; 8] = [133, 0, 0, 0, 0, 0, 0, 0];
/// Our advertisement has a router lifetime of zero, so that nobody uses the node as a default
/// router. Its low preference has no effect then, and marks it as a node's and not the router's.
const ADVERTISEMENT: [u8; 16] = [134, 0, 0, 0, 0, 0x18, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// Waits, with no time limit, for a router to advertise itself.
pub async fn router_on(link: u32, mac: [u8; 6]) -> io::Result<IpAddr> {
    let everyone = IpAddr::V6(ALL_NODES);
    let socket = SessionEnds { local: everyone, remote: everyone, link: Some(link) }.icmpv6()?;
    // FRR takes the MAC for its IPv4 routes' next hop from this option.
    socket
        .send_to(&[&ADVERTISEMENT[..], &SOURCE_MAC_OPTION, &mac].concat(), (ALL_NODES, 0))
        .await?;
    socket.send_to(&SOLICITATION, (ALL_ROUTERS, 0)).await?;
    loop {
        let mut message = [0; ADVERTISEMENT.len()];
        let (length, from) = socket.recv_from(&mut message).await?;
        let is_advertisement = length == message.len() && message[..2] == ADVERTISEMENT[..2];
        if let SocketAddr::V6(from) = from
            && from.ip().is_unicast_link_local()
            && is_advertisement
            && message[4..] != ADVERTISEMENT[4..]
        {
            return Ok((*from.ip()).into());
        }
    }
}
