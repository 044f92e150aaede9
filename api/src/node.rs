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
    doc = "The links of one node. The controller writes it, so that a new leader knows nodes \
           whose agents are away. It has its Node's name, and is deleted with it.",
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
    /// The Ethernet links that are up, apart from pods' links and members of bonds and bridges.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<NodeLink>,
    /// Rises each time that the other nodes lose this one or find it again. It is odd while lost.
    #[serde(default)]
    pub life: u64,
}

/// The state of the node's datapath.
#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct PublicIPNodeStatus {
    /// What the agent has seen of the node's CNI. Absent until a pod has run there.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub pod_network: String,
    /// `HasRoom`: no map of the node is more than four fifths full. `Healthy`: the agent has found
    /// no fault of the node as a whole. Otherwise the message has each one's cause and fix.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct NodeLink {
    /// The interface's name.
    pub name: String,
    /// Its MAC address.
    pub mac: String,
    /// The node's own addresses on it, with their prefix lengths.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// The next hops of its default routes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gateways: Vec<String>,
    /// Where the datapath is attached. Absent means that it is not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hook: Option<Hook>,
    /// Why the hook is not XDP, for a link that needs one.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub hook_reason: String,
    /// For a link with no default route: the MAC that outside traffic comes from.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub router_mac: String,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "UPPERCASE")]
pub enum Hook {
    Xdp,
    Tc,
}

pub type Link = NodeLink;
