//! Membership of solicited-node multicast groups. Without it, a NIC's filter or a switch that
//! snoops MLD would keep neighbour solicitations from us.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv6Addr};

use socket2::{Domain, Socket, Type};

use crate::host::neighbour;
use crate::util::RefCounts;

/// On older kernels, `net.core.optmem_max` limits a socket to about 360 groups.
const GROUPS_PER_SOCKET: usize = 256;

#[derive(Default)]
pub struct Groups {
    /// Each socket, and how many groups it has joined.
    sockets: Vec<(Socket, usize)>,
    /// By link and group: the index of the socket that has joined it.
    joined: HashMap<(u32, Ipv6Addr), usize>,
    /// Addresses with the same last three bytes share a group.
    users: RefCounts<(u32, Ipv6Addr)>,
}

impl Groups {
    pub fn join(&mut self, ip: IpAddr, link: u32) {
        let Some(group) = solicited_node(ip) else { return };
        if !self.users.contains(&(link, group))
            && let Err(error) = self.join_new(group, link)
        {
            tracing::warn!(address = %ip, "neighbours may not resolve it: cannot join {group}: {error}");
            return;
        }
        self.users.acquire((link, group));
    }

    fn join_new(&mut self, group: Ipv6Addr, link: u32) -> io::Result<()> {
        let with_room = self.sockets.iter().position(|(_, groups)| *groups < GROUPS_PER_SOCKET);
        let index = with_room.unwrap_or(self.sockets.len());
        if with_room.is_none() {
            self.sockets.push((Socket::new(Domain::IPV6, Type::DGRAM, None)?, 0));
        }
        let (socket, groups) = &mut self.sockets[index];
        socket.join_multicast_v6(&group, link)?;
        *groups += 1;
        self.joined.insert((link, group), index);
        Ok(())
    }

    pub fn leave(&mut self, ip: IpAddr, link: u32) {
        let Some(group) = solicited_node(ip) else { return };
        if self.users.release(&(link, group))
            && let Some(index) = self.joined.remove(&(link, group))
        {
            let (socket, groups) = &mut self.sockets[index];
            *groups -= 1;
            // Leaving fails only if the link is gone, which has ended the membership anyway.
            let _ = socket.leave_multicast_v6(&group, link);
        }
    }
}

fn solicited_node(ip: IpAddr) -> Option<Ipv6Addr> {
    let IpAddr::V6(ip) = ip else { return None };
    Some(neighbour::solicited_node_group(ip))
}
