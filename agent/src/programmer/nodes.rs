//! Writes what the programs know of this node, and the paths to the other nodes.

use std::collections::BTreeMap;

use anyhow::Result;
use lodestone_ebpf::{Ip, NodeSlot, Peer, Uplink, tunnel};

use super::Programmer;
use crate::plan::NodeId;
use crate::plan::links;

impl Programmer {
    pub(super) fn write_node(&mut self) -> Result<()> {
        let links = self.local.hooked.links.iter().map(|(index, link)| {
            let has_no_route = link.all_gateways().next().is_none();
            let seeks_router =
                (has_no_route && self.segments.iter().any(|one| one.link == *index)).into();
            (
                *index,
                Uplink {
                    mac: link.mac,
                    has_xdp: self.local.with_xdp.contains(index).into(),
                    seeks_router,
                },
            )
        });
        let links: BTreeMap<_, _> = links.collect();
        let first = links.first_key_value().map(|(index, link)| (*index, *link));
        self.tables.peers.links.replace_all(links)?;
        self.tables.peers.put_bonds(&self.local.bonds)?;
        let (has_egress_routes, is_settled) =
            (!self.addresses.with_egress_route.is_empty(), self.synced && self.is_idle());
        self.tables.peers.update_this_node(|this| {
            (this.first_link_index, this.first_link) = first.unwrap_or_default();
            this.isolated = self.local.isolated.into();
            // The flag is cleared only once all is written, as an earlier agent's entries may need
            // it.
            if has_egress_routes || is_settled {
                this.has_egress_routes = has_egress_routes.into();
            }
            if is_settled {
                this.has_fast_path = (!self.addresses.with_fast_path.is_empty()).into();
            }
        })
    }

    /// Lets the programs answer probes. An answer tells peers that this node can serve, so call it
    /// only once the first snapshot is in the maps.
    pub(super) fn answer_probes(&mut self) -> Result<()> {
        let (Some(key), id) = (self.desired.probe_key, NodeId::of(&self.node)) else {
            return Ok(());
        };
        self.tables.peers.update_this_node(|this| {
            (this.key, this.id, this.cookie) = (key, id.0, key.tunnel_cookie())
        })
    }

    pub(super) fn write_peers(&mut self) -> Result<()> {
        let hooked = &self.local.hooked;
        let own = self.desired.internal_ips(&self.node);
        let (mut macs, mut ips) = (BTreeMap::from([(tunnel::mac(), 1)]), BTreeMap::new());
        let (mut routers, mut tunnels) = (BTreeMap::new(), false);
        let public = self.segments.iter().map(|segment| segment.link).collect();
        let needs_the_tunnel = |link| {
            hooked.links.get(&link).is_some_and(|link| link.filters_sources)
                || self.segments.iter().any(|one| one.link == link && one.forces_the_tunnel)
        };
        self.slots.clear();
        for (name, node) in &self.desired.nodes {
            let id = NodeId::of(name);
            if *name == self.node {
                self.slots.insert(id, NodeSlot::THIS_NODE);
                continue;
            }
            let addresses = links::tunnel_addresses(own, &node.addresses);
            let mut peer =
                Peer { addresses, ..links::best_path_to(hooked, id, &node.host, &public) };
            if needs_the_tunnel(peer.link) && addresses.iter().any(|ip| !ip.is_unset()) {
                peer.link |= Peer::BY_TUNNEL;
            }
            self.slots.insert(id, self.tables.peers.put(peer)?);
            tunnels |= peer.needs_the_tunnel();
            ips.extend(addresses.into_iter().filter(|ip| !ip.is_unset()).map(|ip| (ip, 1)));
            let reported = node.host.links.values().map(|link| link.mac);
            macs.extend(reported.chain((peer.link != 0).then_some(peer.mac)).map(|mac| (mac, 1)));
            for theirs in node.host.links.values().filter(|link| link.router.is_some()) {
                let ours =
                    hooked.links.values().filter(|ours| links::share_a_segment(theirs, ours));
                routers.extend(ours.filter_map(|ours| Some((ours.index, theirs.router?))));
            }
        }
        routers.extend(hooked.links.values().filter_map(|link| Some((link.index, link.router?))));
        if routers != self.routers {
            self.routers = routers;
            self.pending.addresses.extend(self.desired.addresses.keys());
        }

        let addresses = links::tunnel_addresses(own, own);
        let routed = hooked.links.values().filter(|link| tunnels && !link.gateways.is_empty());
        let overhead = tunnel::overhead(!Ip::is_unset(&addresses[1]));
        let mtu = routed.map(|link| link.mtu.saturating_sub(overhead)).min().unwrap_or(0);
        self.tables
            .peers
            .update_this_node(|this| (this.addresses, this.tunnel_mtu) = (addresses, mtu))?;
        self.tables.peers.ips.replace_all(ips)?;
        self.tables.peers.macs.replace_all(macs)
    }
}
