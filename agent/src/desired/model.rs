//! The parsed forms of the controller's nodes, addresses and pods.

use std::sync::Arc;

use ipnet::IpNet;
use lodestone_ebpf::{Endpoint, Ip, Port, Protocol, SourceList};
use lodestone_proto::agent as wire;

use super::Destinations;
use crate::host::Host;

#[derive(PartialEq)]
pub struct DesiredNode {
    /// The node's hooked links.
    pub host: Host,
    pub incarnation: u64,
    /// The node's InternalIPs, which are its tunnel endpoints.
    pub addresses: Vec<Ip>,
    pub runtime: String,
}

#[derive(PartialEq)]
pub struct DesiredAddress {
    pub claim: String,
    pub ports: Vec<ServicePort>,
    pub l2: Option<wire::L2>,
    pub routed: Option<wire::Routed>,
    pub pod: Option<wire::OneToOnePod>,
    /// Each node's port blocks.
    pub grants: Vec<(String, Vec<u8>)>,
    pub has_fast_path: bool,
}

#[derive(PartialEq)]
pub struct ServicePort {
    pub protocol: Protocol,
    pub port: Port,
    pub backends: Vec<ServiceBackend>,
    pub local: bool,
    pub is_delegated: bool,
    pub affinity_seconds: u32,
    pub sources: SourceList,
    /// Empty if the port shares a list that another port of the address carries.
    pub source_ranges: Vec<IpNet>,
}

#[derive(PartialEq)]
pub struct ServiceBackend {
    pub endpoint: Endpoint,
    pub node: String,
    pub ready: bool,
    /// The [`pod_digest`](lodestone_proto::pod_digest) of the endpoint's pod, or 0.
    pub pod: u64,
}

#[derive(PartialEq)]
pub struct IdentityPod {
    pub mode: wire::pod::Mode,
    pub leaves_as: Vec<Ip>,
    /// `None` if the identity applies everywhere.
    pub destinations: Option<Arc<Destinations>>,
}

impl DesiredAddress {
    pub fn is_attached(&self) -> bool {
        self.l2.is_some() || self.routed.is_some()
    }

    pub fn is_announced(&self) -> bool {
        self.l2.as_ref().is_some_and(|l2| !l2.holder.is_empty())
            || self.routed.as_ref().is_some_and(|routed| routed.announce)
    }

    /// Whether the CNI's own datapath serves every port.
    pub fn is_delegated(&self) -> bool {
        !self.ports.is_empty() && self.ports.iter().all(|port| port.is_delegated)
    }

    pub fn backends(&self) -> impl Iterator<Item = &ServiceBackend> {
        self.ports.iter().flat_map(|port| &port.backends)
    }

    /// The nodes that the address's packets may be steered to.
    pub fn serving_nodes(&self) -> impl Iterator<Item = &String> {
        let with_pods = self.backends().map(|backend| &backend.node);
        let with_blocks = self.grants.iter().map(|(node, _)| node);
        with_pods.chain(with_blocks).chain(self.pod.iter().map(|pod| &pod.node))
    }

    pub fn blocks_of(&self, node: &str) -> &[u8] {
        self.grants.iter().find(|(owner, _)| owner == node).map_or(&[], |(_, blocks)| blocks)
    }
}
