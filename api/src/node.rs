use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What the node's agent last reported.
#[derive(CustomResource, JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[kube(
    group = "network.cozystack.io",
    version = "v1alpha1",
    kind = "PublicIPNode",
    shortname = "pipnode",
    status = "PublicIPNodeStatus",
    derive = "PartialEq",
    doc = "The network interfaces and the health of one node, as its agent last reported them. \
           The controller writes it, so that a new leader knows the nodes whose agents are down. \
           It has its Node's name, and is deleted with it.",
    printcolumn(name = "Link", type_ = "string", json_path = ".spec.links[?(@.hook)].name"),
    printcolumn(name = "Hook", type_ = "string", json_path = ".spec.links[?(@.hook)].hook"),
    printcolumn(
        name = "Room",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="HasRoom")].status"#
    ),
    printcolumn(
        name = "Healthy",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Healthy")].status"#
    ),
    printcolumn(name = "Pod network", type_ = "string", json_path = ".status.podNetwork"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct PublicIPNodeSpec {
    /// The node's Ethernet interfaces that are up, apart from those of pods and the members of
    /// bonds and bridges.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<NodeLink>,
    /// The node's incarnation number. It rises each time that the other nodes lose this node or
    /// find it again, and is odd while the node is lost.
    #[serde(default)]
    pub life: u64,
}

/// The state of the node's datapath.
#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct PublicIPNodeStatus {
    /// What the agent has detected of the node's CNI. It is absent until a pod has run on the node.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub pod_network: String,
    /// `HasRoom` is true while none of the node's eBPF maps is four fifths full. `Healthy` is true
    /// while the agent has found no fault of the node as a whole. If either is false, its message
    /// has the cause and the fix.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct NodeLink {
    /// The interface's name.
    pub name: String,
    /// The interface's MAC address.
    pub mac: String,
    /// The node's own addresses on the interface, with their prefix lengths.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// The next hops of the interface's default routes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gateways: Vec<String>,
    /// The kernel hook that Lodestone's eBPF programs are attached to. If it is absent, they are
    /// not attached to this interface.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hook: Option<Hook>,
    /// Why the programs are not attached to XDP, on an interface that needs them.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub hook_reason: String,
    /// For an interface with no default route, the MAC address that outside traffic comes from.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub router_mac: String,
    /// If true, the interface's switch port drops packets whose source address is not the node's.
    /// The node then passes packets on through the tunnel.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub filters_sources: bool,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "UPPERCASE")]
pub enum Hook {
    Xdp,
    Tc,
}
