//! What an agent reports, as the engine receives it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::num::NonZero;

use ipnet::IpNet;
use lodestone_api::{Hook, NodeLink};
use lodestone_proto::agent as proto;
use lodestone_proto::agent::Session;

pub enum AgentEvent {
    /// A stream has acknowledged its snapshot.
    Joined,
    /// A stream that had joined has ended.
    Left,
    Links(Vec<NodeLink>),
    Incarnation(u64),
    PodRanges(Vec<IpNet>),
    Sessions(Vec<Session>),
    /// The nodes that answer none of this node's probes.
    Unheard(Vec<String>),
    State(NodeState),
    /// The state of the node's checks for conflicts. It comes just before an acknowledgement.
    Checked {
        oldest_pending: Option<NonZero<u64>>,
        /// The MAC of the other host that answers for each address.
        rivals: BTreeMap<IpAddr, String>,
    },
    Acked {
        revision: u64,
        problems: BTreeMap<IpAddr, String>,
        /// The addresses that the node has taken over as a standby.
        taken_over: Vec<IpAddr>,
    },
    PortDemand {
        ip: IpAddr,
        blocks: usize,
    },
}

#[derive(Default, PartialEq)]
pub struct NodeState {
    pub pod_network: String,
    /// Faults and full maps are sets, so that reporting them in another order causes no write.
    pub faults: BTreeSet<String>,
    pub full_maps: BTreeSet<String>,
}

pub fn link_from_proto(link: proto::Link) -> NodeLink {
    let hook = match link.hook() {
        proto::Hook::None => None,
        proto::Hook::Xdp => Some(Hook::Xdp),
        proto::Hook::Tc => Some(Hook::Tc),
    };
    let proto::Link {
        name,
        mac,
        addresses,
        gateways,
        hook_reason,
        router_mac,
        filters_sources,
        ..
    } = link;
    NodeLink { name, mac, addresses, gateways, hook, hook_reason, router_mac, filters_sources }
}
