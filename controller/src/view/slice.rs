//! What the controller keeps of an EndpointSlice.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use serde_json::Value;

use super::json::{ip, items, text};

/// Whether an endpoint takes new flows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Unready,
    /// The endpoint is terminating but still serving, so it is used only if no other is ready.
    LastResort,
    Ready,
}

#[derive(PartialEq)]
pub struct SliceView {
    pub service: String,
    /// The slice's label says that Kubernetes wrote it from the Service's selector. A tenant can
    /// forge that label.
    pub from_selector: bool,
    /// Target ports by the name of the Service's port.
    pub ports: BTreeMap<String, u16>,
    pub endpoints: Vec<(IpAddr, Health)>,
    /// An address that is left out of `endpoints`, because it is not an endpoint's first or cannot
    /// be parsed. A CNI may still send traffic to it.
    pub unread_address: Option<String>,
}

impl SliceView {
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
        let mut unread = all.filter(|(position, address)| *position > 0 || ip(address).is_none());
        Some(Self {
            unread_address: unread.next().map(|(_, address)| text(address)),
            service: labels["kubernetes.io/service-name"].as_str()?.into(),
            from_selector: labels["endpointslice.kubernetes.io/managed-by"]
                == "endpointslice-controller.k8s.io",
            ports: items(&slice["ports"]).filter_map(port).collect(),
            endpoints: items(&slice["endpoints"]).filter_map(endpoint).collect(),
        })
    }

    /// Whether `ip` is the dummy endpoint that Cilium lists for a Service that its proxy serves.
    /// Nothing is sent to it.
    pub fn is_placeholder(&self, ip: IpAddr) -> bool {
        ip == Ipv4Addr::new(192, 192, 192, 192) && self.ports.values().all(|port| *port == 9999)
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.endpoints.iter().map(|(ip, _)| *ip)
    }
}
