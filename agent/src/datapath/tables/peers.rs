//! The maps that say how to reach other nodes.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{Array, MapData};
use bytemuck::Zeroable;
use lodestone_ebpf::{Ip, Mac, NodeSlot, Peer, ThisNode, Uplink};

use crate::datapath::maps::{Mirror, take_map};
use crate::plan::NodeId;
use crate::plan::slots::Slots;

pub struct Peers {
    pub links: Mirror<u32, Uplink>,
    pub macs: Mirror<Mac, u8>,
    pub ips: Mirror<Ip, u8>,
    bonds: Array<MapData, u32>,
    written_bonds: BTreeMap<u32, u32>,
    this: Array<MapData, ThisNode>,
    written_this: ThisNode,
    peers: Array<MapData, Peer>,
    slots: Slots<NodeId>,
    written: BTreeMap<NodeId, Peer>,
}

impl Peers {
    pub(super) fn adopt(programs: &mut Ebpf) -> Result<Self> {
        let peers: Array<_, Peer> = take_map(programs, "PEERS")?;
        let (mut slots, mut written) = (BTreeMap::new(), BTreeMap::new());
        for (slot, peer) in (0..).zip(peers.iter()) {
            let peer = peer?;
            if peer.id != 0 {
                slots.insert(NodeId(peer.id), slot);
                written.insert(NodeId(peer.id), peer);
            }
        }
        let this: Array<_, ThisNode> = take_map(programs, "THIS_NODE")?;
        let bonds: Array<_, u32> = take_map(programs, "BONDS")?;
        let members = (0..).zip(bonds.iter().flatten()).filter(|(_, bond)| *bond != 0);
        Ok(Self {
            written_bonds: members.collect(),
            bonds,
            links: Mirror::adopt(programs, "LINKS")?,
            macs: Mirror::adopt(programs, "PEER_MACS")?,
            ips: Mirror::adopt(programs, "PEER_IPS")?,
            written_this: this.get(&0, 0)?,
            this,
            slots: Slots::new(NodeSlot::FIRST_PEER.0.into()..peers.len(), slots),
            peers,
            written,
        })
    }

    /// `desired` maps each member link to its bond.
    pub fn put_bonds(&mut self, desired: &BTreeMap<u32, u32>) -> Result<()> {
        let room = self.bonds.len();
        for member in self.written_bonds.keys().chain(desired.keys()).filter(|index| **index < room)
        {
            if self.written_bonds.get(member) != desired.get(member) {
                self.bonds.set(*member, desired.get(member).unwrap_or(&0), 0)?;
            }
        }
        self.written_bonds.clone_from(desired);
        Ok(())
    }

    pub fn ids(&self) -> impl Iterator<Item = NodeId> {
        self.written.keys().copied()
    }

    /// The links whose neighbours are reached through the tunnel.
    pub fn tunnelled_links(&self) -> BTreeSet<u32> {
        let peers = self.written.values().filter(|peer| peer.link & Peer::BY_TUNNEL != 0);
        peers.map(Peer::shared_link).collect()
    }

    pub fn put(&mut self, peer: Peer) -> Result<NodeSlot> {
        let id = NodeId(peer.id);
        let slot = self.slots.assign(id).context("the cluster has too many nodes")?;
        if self.written.get(&id) != Some(&peer) {
            self.peers.set(slot, &peer, 0)?;
            self.written.insert(id, peer);
        }
        Ok(NodeSlot(slot as u16))
    }

    pub fn remove(&mut self, id: NodeId) -> Result<()> {
        self.written.remove(&id);
        let Some(slot) = self.slots.release(&id) else { return Ok(()) };
        Ok(self.peers.set(slot, &Peer::zeroed(), 0)?)
    }

    pub fn this_node(&self) -> &ThisNode {
        &self.written_this
    }

    pub fn update_this_node(&mut self, change: impl FnOnce(&mut ThisNode)) -> Result<()> {
        let mut this = self.written_this;
        change(&mut this);
        if this != self.written_this {
            self.this.set(0, &this, 0)?;
            self.written_this = this;
        }
        Ok(())
    }
}
