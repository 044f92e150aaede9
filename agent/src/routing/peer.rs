//! A peer as the controller describes it.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use lodestone_bgp::{Role, bfd};
use lodestone_proto::agent as wire;

use crate::host::HostLink;

#[derive(Clone, Debug, PartialEq)]
pub struct PeerConfig {
    pub local_asn: u32,
    pub peer_asn: u32,
    pub role: Option<Role>,
    /// With `None`, the peer is whichever router advertises itself on the interface.
    pub address: Option<IpAddr>,
    pub interface: Option<String>,
    pub port: u16,
    /// The session's source is the node's address within this network.
    pub source: Option<IpNet>,
    pub multihop: bool,
    pub hold_seconds: u16,
    pub restart_seconds: Option<u16>,
    pub password: Option<wire::Password>,
    pub bfd: Option<bfd::Config>,
}

impl PeerConfig {
    pub fn parse(peer: &wire::Peer) -> Result<Self> {
        ensure!(!peer.is_faulty, "its status says what is wrong");
        ensure!(!peer.address.is_empty() || !peer.interface.is_empty(), "it is nowhere");
        ensure!(!matches!(peer.hold_seconds, 1 | 2), "the hold time is too short");
        let bfd = peer.bfd.map(|bfd| {
            let multiplier = bfd.multiplier.try_into().ok().filter(|multiplier| *multiplier > 0);
            ensure!(bfd.interval_milliseconds > 0, "BFD has no interval");
            let interval = Duration::from_millis(bfd.interval_milliseconds.into());
            Ok(bfd::Config { interval, multiplier: multiplier.context("BFD's multiplier")? })
        });
        let role = |code| Role::from_code(u8::try_from(code)?).context("an unknown role");
        Ok(Self {
            role: peer.role.map(role).transpose()?,
            local_asn: peer.local_asn,
            peer_asn: peer.peer_asn,
            address: given(&peer.address).map(str::parse).transpose()?,
            interface: given(&peer.interface).map(String::from),
            port: peer.port.try_into()?,
            source: given(&peer.source).map(str::parse).transpose()?,
            multihop: peer.multihop,
            hold_seconds: peer.hold_seconds.try_into()?,
            restart_seconds: Some(peer.restart_seconds.try_into()?).filter(|seconds| *seconds > 0),
            password: peer.password.clone(),
            bfd: bfd.transpose()?,
        })
    }

    /// Whether the router is a neighbour on this link.
    pub fn is_on(&self, link: &HostLink) -> bool {
        match (&self.interface, self.address) {
            (Some(name), _) => *name == link.name,
            (None, Some(ip)) => link.is_on_subnet_of(ip) || link.gateways.contains(&ip),
            (None, None) => false,
        }
    }

    /// Whether routers may lie between. An internal peer need not be a neighbour.
    pub fn may_be_far(&self) -> bool {
        (self.multihop || self.local_asn == self.peer_asn)
            && self.interface.is_none()
            && self.bfd.is_none()
    }
}

fn given(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}
