use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bgp, ReclaimPolicy};

/// Where the addresses come from, and who may have them.
#[derive(CustomResource, KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[kube(
    group = "network.cozystack.io",
    version = "v1alpha1",
    kind = "PublicIPClass",
    plural = "publicipclasses",
    shortname = "pipclass",
    status = "PublicIPClassStatus",
    derive = "PartialEq",
    doc = "A source of public addresses, like a StorageClass. Claims that name no class use the \
           one annotated `publicipclass.network.cozystack.io/is-default-class: \"true\"`.",
    printcolumn(
        name = "Default",
        type_ = "string",
        json_path = r".metadata.annotations.publicipclass\.network\.cozystack\.io/is-default-class"
    ),
    printcolumn(name = "Reclaim", type_ = "string", json_path = ".spec.reclaimPolicy"),
    printcolumn(name = "Bound-v4", type_ = "integer", json_path = ".status.ipv4.bound"),
    printcolumn(name = "Free-v4", type_ = "string", json_path = ".status.ipv4.free"),
    printcolumn(name = "Bound-v6", type_ = "integer", json_path = ".status.ipv6.bound"),
    printcolumn(name = "Free-v6", type_ = "string", json_path = ".status.ipv6.free"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].status"#
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct PublicIPClassSpec {
    /// The backend that announces the addresses and serves their traffic. `lodestone.cozystack.io`
    /// is Lodestone's own agents. Any other provisioner must run beside the controller. This field
    /// cannot be changed.
    #[serde(default = "own_provisioner")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("provisioner cannot be changed"))]
    pub provisioner: String,
    /// The reclaim policy that new PublicIPs start with.
    #[serde(default)]
    pub reclaim_policy: ReclaimPolicy,
    /// Selects the namespaces that may claim from this class. If it is absent, all may.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<LabelSelector>,
    /// If set, each `type: LoadBalancer` Service that names no claim gets one from this class.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_claim: Option<AutoClaim>,
    /// The most addresses that one namespace may have from this class. Addresses that it left
    /// Released count too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub per_namespace_limit: Option<PerNamespaceLimit>,
    /// If true, the class hands out no addresses. Reserved and restored PublicIPs still bind to
    /// their claims.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    /// The provisioner's settings.
    #[serde(default)]
    pub parameters: Parameters,
}

impl PublicIPClass {
    /// Whether Lodestone's own agents serve the class.
    pub fn is_ours(&self) -> bool {
        self.spec.provisioner == crate::PROVISIONER
    }

    /// The usage of each IP family that the class has, with the family's name.
    pub fn usage(&self) -> impl Iterator<Item = (&'static str, &Usage)> {
        let both =
            self.status.iter().flat_map(|status| [("IPv4", &status.ipv4), ("IPv6", &status.ipv6)]);
        both.filter_map(|(family, usage)| Some((family, usage.as_ref()?)))
    }

    /// The condition, if it was set for the present spec.
    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        let conditions = self.status.iter().flat_map(|status| &status.conditions);
        crate::condition::find(conditions, type_, self.metadata.generation)
    }
}

fn own_provisioner() -> String {
    crate::PROVISIONER.into()
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct AutoClaim {
    /// Selects the namespaces that get automatic claims. If it is absent, all that may claim from
    /// the class do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<LabelSelector>,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct PerNamespaceLimit {
    /// The limit on IPv4 addresses. If it is absent, there is no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ipv4: Option<u32>,
    /// The limit on IPv6 addresses. If it is absent, there is no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ipv6: Option<u32>,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Parameters {
    /// The addresses to hand out: CIDRs (`203.0.113.128/25`), ranges (`192.0.2.10-192.0.2.20`) and
    /// single addresses, in either family. Removing an entry does not affect PublicIPs that already
    /// exist.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024))]
    pub addresses: Vec<String>,
    /// Parts of `addresses` that are never handed out, written in the same forms.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024))]
    pub exclude: Vec<String>,
    /// Selects the nodes that may announce the addresses. If it is absent, all may.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<LabelSelector>,
    /// The addresses outside the cluster that hand-written EndpointSlices may name, written like
    /// `addresses`. Such an endpoint sees the public address as its client, and its connections end
    /// when the address moves to another node. This cannot be used with `bgp`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024))]
    pub external_endpoints: Vec<String>,
    /// If true, a connection that the CNI has admitted skips the node's network stack. A new
    /// NetworkPolicy then takes up to a second longer to stop it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fast_path: bool,
    /// Settings for announcing the addresses with ARP and NDP. That is on unless `bgp` is set and
    /// this is not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub l2: Option<L2>,
    /// If set, the addresses are announced to PublicIPPeers over BGP. Write `{}` for the defaults.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bgp: Option<Bgp>,
    /// Settings for a provisioner other than Lodestone's own, such as a cloud's `region`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub options: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
pub struct L2 {
    /// The names of the interfaces to answer ARP and NDP on. If it is empty, a node uses the
    /// interface whose subnet has the address, or else the one with the default route.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(min = 1, max = 15)))]
    pub interfaces: Vec<String>,
    /// The router's addresses, at most one of each family, for interfaces that have no default
    /// route.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 2), inner(length(max = 64)))]
    pub gateways: Vec<String>,
    /// If true, nodes on the class's segment pass packets to each other through the tunnel, for
    /// every class. They do so anyway when they find that the switch filters by source address.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tunnel: bool,
}

/// How full the class is, and whether it works.
#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct PublicIPClassStatus {
    /// All the class's addresses as canonical CIDRs: its ranges without `exclude`, and any of its
    /// PublicIPs outside them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cidrs: Vec<String>,
    /// For a class of another provisioner, the addresses that its backend was last given.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub backend_cidrs: Vec<String>,
    /// How many IPv4 addresses are in each state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ipv4: Option<Usage>,
    /// How many IPv6 addresses are in each state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ipv6: Option<Usage>,
    /// The last 1,024 addresses that returned to the range, oldest first. They are handed out again
    /// only when no other is free.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recently_freed: Vec<String>,
    /// `Ready` is true when the class can hand out addresses. `Overlapping` is true when part of
    /// its ranges belongs to an older class or to the cluster's own networks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
pub struct Usage {
    /// The number of usable addresses. It is decimal text, because an IPv6 range can outgrow 64
    /// bits.
    pub total: String,
    /// The number of addresses that are bound to a claim.
    pub bound: u32,
    /// The number of addresses whose claim is gone, and that have not been reclaimed.
    pub released: u32,
    /// The number of addresses that are reserved for a particular claim.
    pub reserved: u32,
    /// The number of addresses that any claim can have, as decimal text.
    pub free: String,
}
