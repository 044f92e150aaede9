use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Which pods use which claim's addresses as the source of their outbound traffic.
#[derive(CustomResource, KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[kube(
    group = "network.cozystack.io",
    version = "v1alpha1",
    kind = "EgressIdentity",
    plural = "egressidentities",
    shortname = "egress",
    namespaced,
    status = "EgressIdentityStatus",
    derive = "PartialEq",
    doc = "Makes a claim's addresses the source of the outbound traffic of a group of pods. A pod \
           that names a claim itself uses that one. Otherwise it uses the oldest EgressIdentity \
           that selects it, and the name breaks a tie.",
    printcolumn(name = "Claim", type_ = "string", json_path = ".spec.claimName"),
    printcolumn(name = "Address", type_ = "string", json_path = ".status.addresses[0]"),
    printcolumn(name = "Mode", type_ = "string", json_path = ".spec.mode"),
    printcolumn(name = "Pods", type_ = "integer", json_path = ".status.pods"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].status"#
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].reason"#
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct EgressIdentitySpec {
    /// The name of a claim in the same namespace. While the claim has no address of an IP family,
    /// the pods' packets of that family to the outside are dropped.
    #[schemars(length(min = 1, max = 253))]
    pub claim_name: String,
    /// Selects pods in the same namespace. Write `{}` to select all. Pods with `hostNetwork` are
    /// left out.
    #[x_kube(validation = Rule::new(
        "!has(self.matchExpressions) || self.matchExpressions.all(e, \
         has(e.values) && size(e.values) > 0 ? \
         e.operator == 'In' || e.operator == 'NotIn' : \
         e.operator == 'Exists' || e.operator == 'DoesNotExist')"
    ).message("each expression takes In or NotIn with values, or Exists or DoesNotExist with none"))]
    pub pod_selector: LabelSelector,
    /// With `Pods`, only the pods' own traffic uses the address. With `Gateway`, so does the
    /// traffic that they forward for a private network.
    #[serde(default)]
    pub mode: EgressMode,
    /// The destinations that the identity applies to: CIDRs, ranges (`192.0.2.10-192.0.2.20`) and
    /// single addresses. Other traffic is left to the CNI. If it is empty, the identity applies to
    /// everything but the cluster's pods, Services and nodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(max = 1024)))]
    pub destinations: Vec<String>,
    /// Destinations whose traffic is left to the CNI, written like `destinations`. They take
    /// precedence over `destinations`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(max = 1024)))]
    pub excluded_destinations: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EgressMode {
    #[default]
    Pods,
    Gateway,
}

/// Which pods have the identity, and whether it is served.
#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct EgressIdentityStatus {
    /// The source addresses of the pods' outbound traffic.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// How many scheduled pods the selector matches.
    #[serde(default)]
    pub selected_pods: u32,
    /// How many of the selected pods have this identity.
    #[serde(default)]
    pub pods: u32,
    /// The older EgressIdentities that some of the selected pods have instead.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overridden_by: Vec<String>,
    /// `Attached` is true when the identity has its claim, and `Ready` when a packet sent now
    /// leaves from the address. `Overlapping` is true when some selected pods do not have this
    /// identity. `PortsAvailable` is true while a busy node can get more source ports.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}
