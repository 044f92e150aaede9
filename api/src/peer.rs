use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, Time};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The router, and how nodes connect to it.
#[derive(CustomResource, KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[kube(
    group = "network.cozystack.io",
    version = "v1alpha1",
    kind = "PublicIPPeer",
    shortname = "pippeer",
    status = "PublicIPPeerStatus",
    derive = "PartialEq",
    doc = "A BGP neighbour. Each selected node connects to it and announces the attached addresses \
           of the classes that have `parameters.bgp`. Nodes never install its routes.",
    printcolumn(name = "Address", type_ = "string", json_path = ".spec.peerAddress"),
    printcolumn(name = "ASN", type_ = "integer", json_path = ".spec.peerASN"),
    printcolumn(name = "Established", type_ = "integer", json_path = ".status.established"),
    printcolumn(name = "Nodes", type_ = "integer", json_path = ".status.selectedNodes"),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].reason"#
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(
    validation = Rule::new("has(self.peerAddress) || has(self.interface)")
        .message("set peerAddress, or interface for unnumbered peering"),
    validation = Rule::new("!(has(self.multihop) && self.multihop && (has(self.bfd) || has(self.interface)))")
        .message("multihop goes with neither bfd nor interface"),
    validation = Rule::new("!has(self.localRole) || self.localASN != self.peerASN")
        .message("localRole is only for eBGP"),
)]
#[serde(rename_all = "camelCase")]
pub struct PublicIPPeerSpec {
    /// The nodes' AS number. If it equals `peerASN`, the session is iBGP.
    #[serde(rename = "localASN")]
    #[schemars(with = "i64", range(min = 1, max = 4_294_967_294u32))]
    pub local_asn: u32,
    /// The router's AS number.
    #[serde(rename = "peerASN")]
    #[schemars(with = "i64", range(min = 1, max = 4_294_967_294u32))]
    pub peer_asn: u32,
    /// The nodes' role in an eBGP session (RFC 9234). It is `Customer` if the router's is provider.
    /// If it is absent, no role is offered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local_role: Option<BgpRole>,
    /// The router's IPv4 or IPv6 address. One session carries the routes of both families.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub peer_address: Option<String>,
    /// The interface that the router is on. If there is no `peerAddress`, the node finds the router
    /// by its IPv6 router advertisements.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 15))]
    pub interface: Option<String>,
    /// The router's TCP port.
    #[serde(default = "number::<179>")]
    #[schemars(range(min = 1))]
    pub peer_port: u16,
    /// The address to connect from, or a CIDR that contains one address of each node. If it is
    /// absent, the node's routes decide.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub source_address: Option<String>,
    /// If true, an eBGP router may be outside the node's subnets.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub multihop: bool,
    /// Selects the nodes that connect to the router. If it is absent, all do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<LabelSelector>,
    /// The name of a Secret in Lodestone's namespace. Its key `password` signs the connection with
    /// TCP MD5.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub password_secret_name: Option<String>,
    /// The hold time to offer the router. Keepalives are sent at a third of the hold time that both
    /// agree on.
    #[serde(default = "number::<30>")]
    #[schemars(range(min = 3))]
    pub hold_time_seconds: u16,
    /// How long the router keeps a node's routes while its agent is down. A value of 0 turns
    /// graceful restart off.
    #[serde(default = "number::<120>")]
    #[schemars(range(max = 4095))]
    pub restart_time_seconds: u16,
    /// If set, single-hop BFD is on. Write `{}` for the defaults.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bfd: Option<Bfd>,
}

// The numbers are RFC 9234's.
#[derive(Serialize, Deserialize, JsonSchema, Clone, Copy, Debug, PartialEq)]
pub enum BgpRole {
    Provider = 0,
    RouteServer = 1,
    RouteServerClient = 2,
    Customer = 3,
    Peer = 4,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Bfd {
    /// The time between BFD packets, in both directions. The router's interval is used if it is
    /// longer.
    #[serde(default = "number::<300>")]
    #[schemars(range(min = 10, max = 60_000))]
    pub interval_milliseconds: u16,
    /// How many BFD packets the router may miss before it withdraws the node's routes.
    #[serde(default = "number::<3>")]
    #[schemars(range(min = 2, max = 255))]
    pub multiplier: u16,
}

fn number<const VALUE: u16>() -> u16 {
    VALUE
}

/// The state of each node's session with the router.
#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct PublicIPPeerStatus {
    /// How many nodes with an agent the selector matches.
    #[serde(default)]
    pub selected_nodes: u32,
    /// How many of the selected nodes have an established session.
    #[serde(default)]
    pub established: u32,
    /// The sessions of at most 256 nodes, the unhealthy ones first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sessions: Vec<PeerSession>,
    /// `Ready` is true when every selected node has its session, and BFD is up if it is on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct PeerSession {
    /// The node's name.
    pub node: String,
    /// The session's state. It is `Unknown` while the node's agent does not report.
    pub state: SessionState,
    /// When the session was established.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,
    /// The router's address, as configured or discovered.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub address: String,
    /// How many routes the node has announced.
    #[serde(default)]
    pub routes: u32,
    /// The capabilities that both ends have agreed on, among `IPv4`, `IPv6` and `GracefulRestart`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub capabilities: Vec<String>,
    /// The state of BFD if it is on: `Down`, `Init` or `Up`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub bfd: String,
    /// The reason of the last error, such as `WrongPeerASN`. It stays after the session is back.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_error_reason: String,
    /// The cause of the last error, and its fix.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_error: String,
}

#[derive(
    Serialize, Deserialize, JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display,
)]
pub enum SessionState {
    #[default]
    Unknown,
    Connecting,
    Established,
}
