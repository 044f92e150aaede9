//! PublicIPPeers and their passwords, and the form in which agents get them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::ByteString;
use lodestone_api::{PublicIPPeer, PublicIPPeerSpec};
use lodestone_proto::agent as proto;
use serde::Deserialize;
use serde_json::Value;

use crate::cache::{Affected, Nodes};
use crate::collections::replace;
use crate::view::{FirstError, one_network};

/// The longest key that Linux accepts for TCP MD5.
const MAX_PASSWORD_BYTES: usize = 80;

#[derive(Default)]
pub struct Peering {
    pub peers: BTreeMap<String, PublicIPPeer>,
    /// The passwords, by the name of their Secret.
    pub passwords: BTreeMap<String, proto::Password>,
}

/// Reads a Secret's `password`, and keeps nothing else. A final line break is dropped, since an
/// editor or `echo` added it.
pub fn password(secret: &Value) -> Option<proto::Password> {
    let ByteString(mut key) = ByteString::deserialize(&secret["data"]["password"]).ok()?;
    while key.pop_if(|last| b"\r\n".contains(last)).is_some() {}
    Some(proto::Password { key })
}

fn router_address(text: &str, has_interface: bool) -> Result<IpAddr, String> {
    let ip = text.trim().parse::<IpAddr>().map(|ip| ip.to_canonical());
    match ip.map_err(|_| format!("{text:?} is not an address, as 192.0.2.1 and 2001:db8::1 are"))? {
        ip if ip.is_unspecified() || ip.is_multicast() => Err(format!("no router can have {ip}")),
        IpAddr::V6(ip) if ip.is_unicast_link_local() && !has_interface => {
            Err(format!("{ip} is link-local, so set spec.interface too"))
        }
        ip => Ok(ip),
    }
}

impl Peering {
    pub fn set_peer(&mut self, name: &String, new: Option<PublicIPPeer>, affected: &mut Affected) {
        fn rules(peer: &PublicIPPeer) -> impl PartialEq {
            (&peer.spec, &peer.metadata.labels)
        }
        let old = replace(&mut self.peers, name, new);
        affected.peerings |= old.as_ref().map(rules) != self.peers.get(name).map(rules);
        affected.peers.insert(name.clone());
    }

    /// Returns the peer in the form that agents get, and the first error in its spec.
    pub fn read_peer(
        &self,
        nodes: &Nodes,
        name: &str,
        spec: &PublicIPPeerSpec,
    ) -> (proto::Peer, Option<String>) {
        let mut errors = FirstError(None);
        let selector = errors.selector("nodeSelector", &spec.node_selector);
        // With an unreadable selector the peer goes to every node, so each keeps any session it
        // has.
        let is_selected = |labels| !selector.is_readable() || selector.matches(labels);
        let nodes = nodes.objects.iter().filter(|(_, node)| is_selected(&node.labels));
        let interface = spec.interface.as_deref().unwrap_or_default().trim();
        let address = spec.peer_address.as_ref().and_then(|text| {
            errors.note("peerAddress", router_address(text, !interface.is_empty()))
        });
        let source = spec.source_address.as_ref().and_then(|text| {
            let is_ipv4 = address.is_some_and(|ip| ip.is_ipv4());
            let source =
                one_network(text).and_then(|source| match source.addr().is_ipv4() == is_ipv4 {
                    true => Ok(source),
                    false => Err("it is not of the router's address family".into()),
                });
            errors.note("sourceAddress", source)
        });
        let password = spec
            .password_secret_name
            .as_ref()
            .and_then(|secret| errors.note("passwordSecretName", self.password_in(secret.trim())));
        let bfd = spec.bfd.as_ref().map(|bfd| proto::Bfd {
            interval_milliseconds: bfd.interval_milliseconds.into(),
            multiplier: bfd.multiplier.into(),
        });
        let peer = proto::Peer {
            name: name.into(),
            nodes: nodes.map(|(name, _)| name.clone()).collect(),
            is_faulty: errors.0.is_some(),
            local_asn: spec.local_asn,
            peer_asn: spec.peer_asn,
            role: spec.local_role.map(|role| role as u32),
            address: address.map(|ip| ip.to_string()).unwrap_or_default(),
            interface: interface.into(),
            port: spec.peer_port.into(),
            source: source.map(|network| network.to_string()).unwrap_or_default(),
            multihop: spec.multihop,
            hold_seconds: spec.hold_time_seconds.into(),
            restart_seconds: spec.restart_time_seconds.into(),
            password: password.filter(|_| errors.0.is_none()),
            bfd,
        };
        (peer, errors.0)
    }

    fn password_in(&self, secret: &str) -> Result<proto::Password, String> {
        let password = self.passwords.get(secret).ok_or_else(|| {
            format!("Lodestone's namespace has no Secret {secret} with the key \"password\"")
        })?;
        let fits = (1..=MAX_PASSWORD_BYTES).contains(&password.key.len());
        fits.then(|| password.clone()).ok_or_else(|| {
            format!("the password in {secret} must be 1 to {MAX_PASSWORD_BYTES} bytes")
        })
    }
}
