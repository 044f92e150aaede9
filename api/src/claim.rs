use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, OwnerReference};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::address::IpFamily;
use crate::condition;

/// What the tenant asks for. Every field is optional.
#[derive(CustomResource, KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[kube(
    group = "network.cozystack.io",
    version = "v1alpha1",
    kind = "PublicIPClaim",
    shortname = "pipc",
    namespaced,
    status = "PublicIPClaimStatus",
    derive = "PartialEq",
    doc = "A tenant's request for a public address, like a PersistentVolumeClaim. A Service or a \
           pod names it in the annotation `network.cozystack.io/public-ip-claim`, and an \
           EgressIdentity in `spec.claimName`.",
    validation = Rule::new(
        "!has(oldSelf.spec.className) || has(self.spec.className) && \
         (self.spec.className == oldSelf.spec.className || \
         has(self.status) && has(self.status.switchedTo) && \
         self.spec.className == self.status.switchedTo)"
    ).message("className cannot be changed or removed once set: create another claim"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(
        name = "IPv4",
        type_ = "string",
        json_path = r#".status.publicIPs[?(@.family=="IPv4")].address"#
    ),
    printcolumn(
        name = "IPv6",
        type_ = "string",
        json_path = r#".status.publicIPs[?(@.family=="IPv6")].address"#
    ),
    printcolumn(name = "Attached", type_ = "string", json_path = ".status.attachedTo[0].name"),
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
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Class", type_ = "string", json_path = ".spec.className", priority = "1"),
    printcolumn(name = "Node", type_ = "string", json_path = ".status.nodes[0]", priority = "1")
)]
#[x_kube(
    validation = Rule::new(
        "!has(oldSelf.publicIPNames) || \
         oldSelf.publicIPNames.all(n, has(self.publicIPNames) && n in self.publicIPNames)"
    ).message("publicIPNames cannot be changed or removed once set: create another claim"),
    validation = Rule::new("self.family == oldSelf.family || self.family == 'Dual'")
        .message("family can only be changed to Dual: create another claim"),
    validation = Rule::new(
        "!has(self.publicIPNames) || ['IPv4', 'IPv6'].all(f, self.publicIPNames.filter(n, \
         n.matches('^pip(-[0-9]+){4}$') == (f == 'IPv4')).size() <= \
         (self.family in [f, 'Dual'] ? 1 : 0))"
    ).message("publicIPNames takes one PublicIP for each family that spec.family asks for")
)]
#[serde(rename_all = "camelCase")]
pub struct PublicIPClaimSpec {
    /// The class to take addresses from. If it is absent, the default class is used and its name is
    /// filled in on binding. It is updated if an admin switches the addresses to another class.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub class_name: Option<String>,
    /// The IP family of the address. `Dual` binds one address of each family, or neither. You can
    /// change a claim to `Dual` later, and it keeps the address that it has.
    #[serde(default)]
    pub family: Family,
    /// The names of particular PublicIPs to bind, at most one of each family. The claim waits for
    /// any that does not exist. The controller fills this in on binding, and a name cannot be
    /// removed afterwards.
    #[serde(default, rename = "publicIPNames", skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 2), inner(length(max = 45), pattern(r"^pip-[0-9a-f-]+$")))]
    pub public_ip_names: Vec<String>,
    /// Chooses which workload has the claim when several name it. A change takes effect at once, or
    /// for a Service as soon as it has a ready endpoint. When the claim moves between Services,
    /// open connections drain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active_target: Option<Target>,
    /// `Shared` lets several Services use the claim at once on different ports, together with one
    /// EgressIdentity, which needs the ports from 16384 up. A pod never shares a claim.
    #[serde(default)]
    pub sharing: Sharing,
}

impl PublicIPClaim {
    /// The addresses in the claim's status.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let bound = self.status.iter().flat_map(|status| &status.public_ips);
        bound.flat_map(|bound| bound.address.parse()).collect()
    }

    pub fn attachments(&self) -> &[Attachment] {
        self.status.as_ref().map_or(&[], |status| &status.attached_to)
    }

    /// The condition, if it was set for the present spec.
    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        let conditions = self.status.iter().flat_map(|status| &status.conditions);
        condition::find(conditions, type_, self.metadata.generation)
    }

    pub fn is(&self, type_: &str) -> bool {
        self.condition(type_).is_some_and(condition::is_true)
    }

    /// The Service that owns the claim, if the claim is automatic.
    pub fn auto_owner(&self) -> Option<&OwnerReference> {
        let service = self.metadata.labels.as_ref()?.get(crate::AUTO_CLAIM_LABEL)?;
        let mut owners = self.metadata.owner_references.iter().flatten();
        owners.find(|owner| owner.kind == "Service" && owner.name == *service)
    }
}

#[derive(
    Serialize, Deserialize, JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display,
)]
pub enum Family {
    #[default]
    IPv4,
    IPv6,
    Dual,
}

impl Family {
    pub fn members(self) -> &'static [IpFamily] {
        match self {
            Self::IPv4 => &[IpFamily::IPv4],
            Self::IPv6 => &[IpFamily::IPv6],
            Self::Dual => &[IpFamily::IPv4, IpFamily::IPv6],
        }
    }
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sharing {
    #[default]
    Exclusive,
    Shared,
}

#[derive(
    Serialize,
    Deserialize,
    JsonSchema,
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::Display,
)]
pub enum TargetKind {
    #[default]
    Service,
    Pod,
    EgressIdentity,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The workload's kind.
    #[serde(default)]
    pub kind: TargetKind,
    /// The workload's name, in the claim's namespace.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

/// The claim's addresses, and whether they are served.
#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct PublicIPClaimStatus {
    /// `Pending` until the claim has its addresses, and then `Bound`. `Lost` means that a PublicIP
    /// was taken from the claim by force, or that its provider no longer has it. The claim is not
    /// given another.
    #[serde(default)]
    pub phase: ClaimPhase,
    /// The claim's addresses.
    #[serde(default, rename = "publicIPs", skip_serializing_if = "Vec::is_empty")]
    pub public_ips: Vec<BoundAddress>,
    /// The PublicIPs chosen for the claim, while it is being bound to them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allocating: Vec<String>,
    /// The class that an admin has switched the claim's addresses to. It is cleared once
    /// `spec.className` has been updated.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub switched_to: Option<String>,
    /// The workloads that have the claim.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attached_to: Vec<Attachment>,
    /// The nodes that receive the addresses' traffic from the network.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
    /// `Bound` is true when the claim has all its addresses, `Attached` when a workload has the
    /// claim, and `Ready` when a packet sent now is served.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

#[derive(
    Serialize, Deserialize, JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display,
)]
pub enum ClaimPhase {
    #[default]
    Pending,
    Bound,
    Lost,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, PartialEq, Eq)]
pub struct BoundAddress {
    /// The PublicIP's name.
    pub name: String,
    /// The address.
    pub address: String,
    /// The address's IP family.
    pub family: IpFamily,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    /// The workload's kind.
    pub kind: TargetKind,
    /// The workload's name, in the claim's namespace.
    pub name: String,
    /// The ports that the workload has, such as `TCP/443`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<String>,
}
