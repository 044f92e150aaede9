//! The resources of `network.cozystack.io/v1alpha1`, and the names that go with them.
//!
//! The chart's CRDs, `docs/api.md` and `docs/reasons.md` are generated from these types and their
//! doc comments. After a change, run `REGENERATE=1 cargo test -p lodestone-api`.

#![allow(clippy::duplicated_attributes, reason = "printer columns repeat their types")]

pub mod address;
mod bgp;
mod claim;
mod class;
mod identity;
mod node;
mod peer;
mod public_ip;
mod reason;

pub use bgp::*;
pub use claim::*;
pub use class::*;
pub use identity::*;
pub use node::*;
pub use peer::*;
pub use public_ip::*;
pub use reason::Reason;

/// The API group.
pub const GROUP: &str = "network.cozystack.io";
/// The provisioner that is Lodestone's own agent.
pub const PROVISIONER: &str = "lodestone.cozystack.io";
/// The `spec.loadBalancerClass` of Services that only Lodestone may serve.
pub const LOAD_BALANCER_CLASS: &str = "network.cozystack.io/lodestone";
/// The finalizer that protects a claim in use, a bound PublicIP and a class with addresses.
pub const FINALIZER: &str = "network.cozystack.io/protection";
/// The ResourceQuota key that limits a namespace's claims.
pub const CLAIM_QUOTA: &str = "count/publicipclaims.network.cozystack.io";

/// The taint that keeps pods off a new Node until its agent runs. The controller adds it, or the
/// Node registers with it.
pub const AGENT_NOT_READY_TAINT: &str = "network.cozystack.io/agent-not-ready";

/// Names the claim that a Service or a pod uses, in its own namespace. A pod may name several.
pub const CLAIM_ANNOTATION: &str = "network.cozystack.io/public-ip-claim";
/// With the value `cni`, leaves a Service's packets to the CNI. Lodestone still announces the
/// address.
pub const DATAPATH_ANNOTATION: &str = "network.cozystack.io/datapath";
/// With the value `"true"`, marks the class that claims use if they name none.
pub const DEFAULT_CLASS_ANNOTATION: &str = "publicipclass.network.cozystack.io/is-default-class";
/// Marks a claim that `autoClaim` made. The value is the name of its Service.
pub const AUTO_CLAIM_LABEL: &str = "network.cozystack.io/auto-claim";

/// Gives the class that a Service is pinned to, for backends whose pools select Services by label.
pub const CLASS_LABEL: &str = "network.cozystack.io/class";
/// Gives the sharing key that the Services of a Shared claim already have with another backend.
pub const SHARING_KEY_ANNOTATION: &str = "network.cozystack.io/sharing-key";
/// Marks a PublicIP that is being switched between backends. The value is the class of the other
/// backend, which serves the address too.
pub const ALSO_IN_CLASS_ANNOTATION: &str = "network.cozystack.io/also-in-class";
/// Marks a Service whose claim is being switched between backends. The Service is served whatever
/// its type and `loadBalancerClass`, and keeps the old backend's annotations.
pub const SWITCHING_ANNOTATION: &str = "network.cozystack.io/switching";
/// Kubernetes' older form of `spec.loadBalancerSourceRanges`.
pub const SOURCE_RANGES_ANNOTATION: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";

/// The types of conditions.
pub mod condition {
    /// A claim has all its addresses.
    pub const BOUND: &str = "Bound";
    /// A workload has the claim.
    pub const ATTACHED: &str = "Attached";
    /// On a claim: a packet sent now is served. On a class: it can hand out addresses.
    pub const READY: &str = "Ready";
    /// An older class covers part of this class's ranges, or an identity lacks pods that it
    /// selects.
    pub const OVERLAPPING: &str = "Overlapping";
    /// An identity's addresses have source ports to spare.
    pub const PORTS_AVAILABLE: &str = "PortsAvailable";
    /// None of a node's maps is nearly full.
    pub const HAS_ROOM: &str = "HasRoom";
    /// A node's agent has found no fault of the node as a whole.
    pub const HEALTHY: &str = "Healthy";
    /// A Service has the claim that it asks for.
    pub const SERVICE_ATTACHED: &str = "network.cozystack.io/Attached";
    /// A Service has the annotations and labels that tell another backend its address. The message
    /// lists them.
    pub const SERVICE_PINNED: &str = "network.cozystack.io/Pinned";

    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

    /// The condition, if it was set for this generation of its object.
    pub fn find<'a>(
        conditions: impl IntoIterator<Item = &'a Condition>,
        type_: &str,
        generation: Option<i64>,
    ) -> Option<&'a Condition> {
        conditions.into_iter().find(|c| c.type_ == type_ && c.observed_generation == generation)
    }

    pub fn is_true(condition: &Condition) -> bool {
        condition.status == "True"
    }
}
