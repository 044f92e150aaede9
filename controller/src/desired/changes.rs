//! The difference between two revisions of the desired state.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use lodestone_proto::agent as proto;
use prost::bytes::Bytes;

/// One revision of what agents are told. `None` removes.
#[derive(Default)]
pub struct Changes {
    pub revision: u64,
    pub nodes: Vec<(String, Option<proto::Node>)>,
    pub addresses: Vec<(IpAddr, Option<Arc<proto::Address>>)>,
    pub peers: Vec<(String, Option<Arc<proto::Peer>>)>,
    pub policies: Vec<(String, Option<Arc<proto::RoutePolicy>>)>,
    pub guarded: Vec<(String, Option<proto::Selectors>)>,
    /// Each of these comes with whether it is listed now.
    pub pods: Vec<(Arc<ListedPod>, bool)>,
    pub networks: Vec<(IpNet, bool)>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
            && self.addresses.is_empty()
            && self.peers.is_empty()
            && self.policies.is_empty()
            && self.pods.is_empty()
            && self.networks.is_empty()
            && self.guarded.is_empty()
    }
}

#[derive(Debug, PartialEq)]
pub struct ListedPod {
    /// Without its destinations.
    pub pod: proto::Pod,
    /// See [`IdentityView::destinations`](crate::view::IdentityView::destinations).
    pub destinations: Bytes,
}
