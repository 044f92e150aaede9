//! The objects that the engine reconciles.

use std::borrow::Cow;
use std::net::IpAddr;

use kube::api::ObjectMeta;

use super::state::State;
use crate::object::{Key, Kind};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Class(String),
    Claim(Key),
    Address(IpAddr),
    Service(Key),
    Node(String),
    Identity(Key),
    Peer(String),
    Pod(Key),
}

/// The kind and metadata of the object that a subject's Events are about.
pub fn metadata<'a>(state: &'a State, subject: &Subject) -> Option<(Kind, Cow<'a, ObjectMeta>)> {
    let cache = &state.cache;
    let (kind, meta) = match subject {
        Subject::Class(name) => (Kind::Class, &cache.inventory.classes.get(name)?.metadata),
        Subject::Claim(key) => (Kind::Claim, &cache.inventory.claims.get(key)?.metadata),
        Subject::Address(ip) => (Kind::PublicIP, &cache.inventory.public_ips.get(ip)?.metadata),
        Subject::Service(key) => (Kind::Service, &cache.workloads.services.get(key)?.metadata),
        Subject::Node(name) => (Kind::PublicIPNode, &cache.nodes.stored.get(name)?.metadata),
        Subject::Identity(key) => {
            (Kind::Identity, &cache.workloads.identities.get(key)?.object.metadata)
        }
        Subject::Peer(name) => {
            (Kind::Peer, &state.fleet.speakers.peering.peers.get(name)?.metadata)
        }
        Subject::Pod(key) => {
            let (namespace, name) = (Some(key.namespace.clone()), Some(key.name.clone()));
            let uid = Some(cache.workloads.pods.get(key)?.uid.clone());
            return Some((
                Kind::Pod,
                Cow::Owned(ObjectMeta { namespace, name, uid, ..Default::default() }),
            ));
        }
    };
    Some((kind, Cow::Borrowed(meta)))
}
