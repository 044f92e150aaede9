use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::TargetKind;

/// The address, and the claim that it belongs to.
#[derive(CustomResource, KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[kube(
    group = "network.cozystack.io",
    version = "v1alpha1",
    kind = "PublicIP",
    shortname = "pip",
    status = "PublicIPStatus",
    selectable = ".spec.className",
    selectable = ".status.phase",
    derive = "PartialEq",
    doc = "One public address, like a PersistentVolume. Its name is `pip-` and the address \
           with dashes for dots and colons, so no address exists twice: \
           `pip-203-0-113-130`, `pip-2001-db8--7`. A final `::` is written `--0`.",
    validation = Rule::new(
        "self.metadata.name == 'pip-' + self.spec.address.replace('.', '-').replace(':', '-') + \
         (self.spec.address.endsWith(':') ? '0' : '')"
    ).message(
        "the name must be pip- and the address with dashes for dots and colons, \
         such as pip-203-0-113-130 or pip-2001-db8--7"
    ),
    printcolumn(name = "Address", type_ = "string", json_path = ".spec.address"),
    printcolumn(name = "Class", type_ = "string", json_path = ".spec.className"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Namespace", type_ = "string", json_path = ".spec.claimRef.namespace"),
    printcolumn(name = "Claim", type_ = "string", json_path = ".spec.claimRef.name"),
    printcolumn(name = "Node", type_ = "string", json_path = ".status.nodes[0]"),
    printcolumn(name = "Reclaim", type_ = "string", json_path = ".spec.reclaimPolicy"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.message", priority = "1")
)]
#[serde(rename_all = "camelCase")]
pub struct PublicIPSpec {
    /// The class that the address belongs to. The address need not be in the class's ranges. Change
    /// the class with `kubectl publicip switch`.
    #[schemars(length(min = 1, max = 253))]
    pub class_name: String,
    /// The IPv4 or IPv6 address, in its shortest form and in lower case.
    #[schemars(length(max = 45))]
    #[x_kube(
        validation = Rule::new("isIP(self) && ip(self).isGlobalUnicast()")
            .message("must be one unicast IP address, with no prefix length"),
        validation = Rule::new("!isIP(self) || ip.isCanonical(self)")
            .message("must be in its shortest form and in lower case, such as 2001:db8::7")
    )]
    pub address: String,
    /// What happens when the claim is deleted. `Retain` keeps the PublicIP as Released, and
    /// `Delete` returns the address to the class's range.
    #[serde(default)]
    pub reclaim_policy: ReclaimPolicy,
    /// The claim that has the address, that had it, or that it is reserved for. Remove this field
    /// from a Released PublicIP to make it Available.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim_ref: Option<ClaimRef>,
    /// Where the address comes from: the class's own ranges, or a cloud provider.
    #[serde(default)]
    #[x_kube(validation = Rule::new("!has(self.fromClass) || !has(self.providerRef)")
        .message("set fromClass or providerRef, and not both"))]
    pub source: Source,
}

impl PublicIP {
    /// The node that answers ARP or NDP for the address.
    pub fn holder(&self) -> Option<&String> {
        let status = self.status.as_ref()?;
        // Without a failover record, `nodes` has only the nodes that announce over BGP.
        status.nodes.first().filter(|_| status.failover.is_some())
    }

    pub fn provider_id(&self) -> Option<&String> {
        Some(&self.spec.source.provider_ref.as_ref()?.id)
    }

    pub fn phase(&self) -> PublicIPPhase {
        self.status.as_ref().map(|status| status.phase).unwrap_or_default()
    }
}

#[derive(
    Serialize, Deserialize, JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display,
)]
pub enum ReclaimPolicy {
    #[default]
    Retain,
    Delete,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct ClaimRef {
    /// The claim's namespace.
    #[schemars(length(min = 1, max = 63))]
    pub namespace: String,
    /// The claim's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// The claim's UID, which is set on binding. Without it, the address is reserved for any claim
    /// of that namespace and name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1))]
    pub uid: Option<String>,
    /// True if the address was reserved when it was bound. It becomes reserved again when the claim
    /// is deleted, whatever its reclaim policy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reserved: bool,
    /// When the claim with this `uid` was deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub released_at: Option<Time>,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Source {
    /// Set if Lodestone manages the address, so that this object is its only record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_class: Option<FromClass>,
    /// Set if the address is reserved at the class's provider. Lodestone never releases it there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider_ref: Option<ProviderRef>,
}

impl Default for Source {
    fn default() -> Self {
        Self { from_class: Some(FromClass {}), provider_ref: None }
    }
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, PartialEq)]
pub struct ProviderRef {
    /// The provider's name for the address: an allocation ID at AWS, or the address's name at GCP.
    #[schemars(length(max = 253), pattern(r"^[^\s,]+$"))]
    pub id: String,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
pub struct FromClass {}

/// How the address is being used.
#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct PublicIPStatus {
    /// `Available` means that the address has no claim, `Bound` that it has one, and `Released`
    /// that its claim is gone. `Conflict` means that something uses the address without its claim,
    /// and `Lost` that its provider no longer has it.
    #[serde(default)]
    pub phase: PublicIPPhase,
    /// Why the address is in this phase, and what to do about it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The MAC of another host on the network that answers for the address.
    #[serde(rename = "rivalMAC", skip_serializing_if = "Option::is_none")]
    pub rival_mac: Option<String>,
    /// The workloads that the address serves. If there are none, no node announces the address.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub associated_to: Vec<Association>,
    /// The node that answers ARP or NDP for the address, followed by up to 16 nodes that announce
    /// it over BGP.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
    /// How other nodes take over if the node that answers ARP or NDP is lost.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failover: Option<Failover>,
    /// The source ports that each node may use, while an EgressIdentity has the address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port_blocks: Option<PortBlocks>,
    /// The UIDs of this object and of its claim, once the controller has seen them bound. This
    /// distinguishes a claim that was removed by force from one that a restore has not brought back
    /// yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub binding: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct Failover {
    /// The incarnation number (`spec.life` in its PublicIPNode) of the answering node when it was
    /// elected.
    #[serde(default)]
    pub holder_life: u64,
    /// The nodes that take over, in order. They do so without the controller.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub standbys: Vec<Standby>,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, PartialEq, Eq)]
pub struct Standby {
    /// The node's name.
    pub node: String,
    /// The node's incarnation number when it was listed.
    pub life: u64,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq, Eq)]
pub struct PortBlocks {
    /// The blocks of ports of each node that has a selected pod.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub granted: Vec<PortGrant>,
    /// Free blocks that were used before, oldest first. They are granted again only when no other
    /// is free.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub released: Vec<u32>,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, PartialEq, Eq)]
pub struct PortGrant {
    /// The node's name.
    pub node: String,
    /// The numbers of the node's blocks. Block N is the 256 ports that start at N times 256.
    pub blocks: Vec<u32>,
}

#[derive(
    Serialize, Deserialize, JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display,
)]
pub enum PublicIPPhase {
    #[default]
    Available,
    Bound,
    Released,
    Conflict,
    Lost,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, PartialEq, Eq)]
pub struct Association {
    /// The workload's kind.
    pub kind: TargetKind,
    /// The workload's namespace.
    pub namespace: String,
    /// The workload's name.
    pub name: String,
}
