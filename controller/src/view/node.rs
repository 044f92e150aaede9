//! What the controller keeps of a Node, and of the links that its agent reports.

use std::net::IpAddr;

use ipnet::IpNet;
use lodestone_api::NodeLink;
use serde_json::Value;

use super::json::{Labels, ip, items, labels, networks, text};

const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// How fit a node is to attract traffic, best first. Even the worst does so when there is no other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Preference {
    Schedulable,
    Cordoned,
    /// An admin has labelled the node to keep load balancers' traffic off it.
    Excluded,
    NetworkUnavailable,
}

#[derive(PartialEq)]
pub struct NodeView {
    pub uid: String,
    pub labels: Labels,
    pub ready: bool,
    /// The CNI has reported that the node's pod network is down.
    pub network_unavailable: bool,
    pub addresses: Vec<IpAddr>,
    pub internal_ips: Vec<IpAddr>,
    pub pod_networks: Vec<IpNet>,
    pub cordoned: bool,
    pub runtime: String,
}

impl NodeView {
    pub fn read(node: &Value) -> Self {
        let (spec, status) = (&node["spec"], &node["status"]);
        let is = |condition: &str| {
            items(&status["conditions"]).any(|c| c["type"] == condition && c["status"] == "True")
        };
        Self {
            pod_networks: networks(&spec["podCIDRs"]),
            cordoned: spec["unschedulable"] == true,
            runtime: text(&status["nodeInfo"]["containerRuntimeVersion"]),
            uid: text(&node["metadata"]["uid"]),
            labels: labels(node),
            ready: is("Ready"),
            network_unavailable: is("NetworkUnavailable"),
            addresses: items(&status["addresses"]).filter_map(|a| ip(&a["address"])).collect(),
            internal_ips: items(&status["addresses"])
                .filter(|a| a["type"] == "InternalIP")
                .filter_map(|a| ip(&a["address"]))
                .collect(),
        }
    }

    pub fn preference(&self) -> Preference {
        if self.network_unavailable {
            Preference::NetworkUnavailable
        } else if self.labels.contains_key(EXCLUDE_LABEL) {
            Preference::Excluded
        } else if self.cordoned {
            Preference::Cordoned
        } else {
            Preference::Schedulable
        }
    }
}

/// A link that an agent reported, with its addresses parsed.
#[derive(PartialEq)]
pub struct LinkView {
    pub reported: NodeLink,
    pub subnets: Vec<IpNet>,
    pub gateways: Vec<IpAddr>,
}

impl LinkView {
    pub fn new(link: &NodeLink) -> Self {
        Self {
            subnets: link.addresses.iter().flat_map(|text| text.parse()).collect(),
            gateways: link.gateways.iter().flat_map(|text| text.parse()).collect(),
            reported: link.clone(),
        }
    }

    pub fn is_hooked(&self) -> bool {
        self.reported.hook.is_some()
    }
}
