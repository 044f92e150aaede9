//! The difference between two revisions of the desired state.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use lodestone_proto::agent as proto;
use prost::bytes::Bytes;

/// What one revision adds, replaces or removes. An entry with `None` is a removal.
#[derive(Default)]
pub struct Changes {
    pub revision: u64,
    pub nodes: Vec<(String, Option<proto::Node>)>,
    pub addresses: Vec<(IpAddr, Option<Arc<proto::Address>>)>,
    pub checks: Vec<(IpAddr, Option<proto::Check>)>,
    pub peers: Vec<(String, Option<Arc<proto::Peer>>)>,
    pub policies: Vec<(String, Option<Arc<proto::RoutePolicy>>)>,
    pub guarded: Vec<(String, Option<proto::Selectors>)>,
    /// Each pod, and each network below, comes with `true` to list it or `false` to remove it.
    pub pods: Vec<(Arc<ListedPod>, bool)>,
    pub networks: Vec<(IpNet, bool)>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
            && self.addresses.is_empty()
            && self.checks.is_empty()
            && self.peers.is_empty()
            && self.policies.is_empty()
            && self.pods.is_empty()
            && self.networks.is_empty()
            && self.guarded.is_empty()
    }
}

#[derive(Debug, PartialEq)]
pub struct ListedPod {
    /// The pod's entry, without its destinations.
    pub pod: proto::Pod,
    /// The encoded destinations, which all pods of one identity share.
    pub destinations: Bytes,
}
