//! The little that the controller keeps of Kubernetes' own objects. Comparing two views tells
//! whether a change matters.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use lodestone_api::{CLAIM_QUOTA, Link};
use serde_json::Value;

pub type Labels = BTreeMap<String, String>;

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

pub fn ip(value: &Value) -> Option<IpAddr> {
    value.as_str()?.parse().ok()
}

pub fn networks(list: &Value) -> Vec<IpNet> {
    items(list).filter_map(|network| network.as_str()?.parse().ok()).collect()
}

pub fn labels(object: &Value) -> Labels {
    let labels = object["metadata"]["labels"].as_object().into_iter().flatten();
    labels.map(|(key, value)| (key.clone(), text(value))).collect()
}

/// The hard limit of a ResourceQuota on claims. Scoped quotas count only pods and volumes.
pub fn claim_quota(quota: &Value) -> Option<usize> {
    if items(&quota["spec"]["scopes"]).next().is_some()
        || quota["spec"]["scopeSelector"].is_object()
    {
        return None;
    }
    // The API server writes a quantity in its canonical form, so 2000 is "2k".
    let quantity = quota["spec"]["hard"][CLAIM_QUOTA].as_str()?;
    let (digits, scale) = [("k", 1e3), ("Ki", 1024.0), ("M", 1e6)]
        .into_iter()
        .find_map(|(suffix, scale)| Some((quantity.strip_suffix(suffix)?, scale)))
        .unwrap_or((quantity, 1.0));
    Some(digits.parse::<f64>().map_or(usize::MAX, |count| (count * scale) as usize))
}

#[derive(PartialEq)]
pub struct Node {
    pub uid: String,
    pub labels: Labels,
    pub ready: bool,
    pub addresses: Vec<IpAddr>,
    pub internal_ips: Vec<IpAddr>,
    pub pod_networks: Vec<IpNet>,
    pub cordoned: bool,
    pub runtime: String,
}

impl Node {
    pub fn read(node: &Value) -> Self {
        let (spec, status) = (&node["spec"], &node["status"]);
        Self {
            pod_networks: networks(&spec["podCIDRs"]),
            cordoned: spec["unschedulable"] == true,
            runtime: text(&status["nodeInfo"]["containerRuntimeVersion"]),
            uid: text(&node["metadata"]["uid"]),
            labels: labels(node),
            ready: items(&status["conditions"])
                .any(|c| c["type"] == "Ready" && c["status"] == "True"),
            addresses: items(&status["addresses"]).filter_map(|a| ip(&a["address"])).collect(),
            internal_ips: items(&status["addresses"])
                .filter(|a| a["type"] == "InternalIP")
                .filter_map(|a| ip(&a["address"]))
                .collect(),
        }
    }
}

/// A link that an agent reported, with its addresses parsed.
#[derive(PartialEq)]
pub struct NodeLink {
    pub reported: Link,
    pub subnets: Vec<IpNet>,
    pub gateways: Vec<IpAddr>,
}

impl NodeLink {
    pub fn new(link: &Link) -> Self {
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

/// Whether an endpoint takes new flows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Unready,
    /// Terminating but still serving, so only if no other is ready.
    LastResort,
    Ready,
}

#[derive(PartialEq)]
pub struct Slice {
    pub service: String,
    /// By its label, Kubernetes wrote it from the Service's selector. Labels can be forged.
    pub from_selector: bool,
    /// Target ports by the name of the Service's port.
    pub ports: BTreeMap<String, u16>,
    pub endpoints: Vec<(IpAddr, Health)>,
    /// An address that `endpoints` lacks, because it is not an endpoint's first or cannot be
    /// parsed. A CNI may use it all the same.
    pub unread_address: Option<String>,
}

impl Slice {
    pub fn read(slice: &Value) -> Option<Self> {
        let labels = &slice["metadata"]["labels"];
        let port = |port: &Value| {
            let number =
                u16::try_from(port["port"].as_u64()?).ok().filter(|number| *number != 0)?;
            Some((text(&port["name"]), number))
        };
        let endpoint = |endpoint: &Value| {
            let state = &endpoint["conditions"];
            // With `publishNotReadyAddresses`, Kubernetes marks every endpoint ready.
            let health = if state["ready"] != false {
                Health::Ready
            } else if state["terminating"] == true && state["serving"] != false {
                Health::LastResort
            } else {
                Health::Unready
            };
            Some((ip(&endpoint["addresses"][0])?, health))
        };
        let all = items(&slice["endpoints"]).flat_map(|one| items(&one["addresses"]).enumerate());
        let mut unread = all.filter(|(place, address)| *place > 0 || ip(address).is_none());
        Some(Self {
            unread_address: unread.next().map(|(_, address)| text(address)),
            service: labels["kubernetes.io/service-name"].as_str()?.into(),
            from_selector: labels["endpointslice.kubernetes.io/managed-by"]
                == "endpointslice-controller.k8s.io",
            ports: items(&slice["ports"]).filter_map(port).collect(),
            endpoints: items(&slice["endpoints"]).filter_map(endpoint).collect(),
        })
    }

    /// Cilium lists this endpoint for a Service that its proxy serves, and sends nothing to it.
    pub fn is_placeholder(&self, ip: IpAddr) -> bool {
        ip == Ipv4Addr::new(192, 192, 192, 192) && self.ports.values().all(|port| *port == 9999)
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.endpoints.iter().map(|(ip, _)| *ip)
    }
}
