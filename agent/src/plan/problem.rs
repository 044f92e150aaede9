//! Why this node cannot fully serve an address. The text goes into the claim's Ready condition.

use std::net::IpAddr;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum AddressProblem {
    #[error(
        "no link is on the subnet of {0} or has a default route of its family; \
         name one in the class's l2.interfaces"
    )]
    NoLink(IpAddr),
    #[error("none of the class's l2.interfaces ({}) is up and hooked", .0.join(", "))]
    NoNamedLink(Vec<String>),
    #[error("the pod has no network on {node} yet")]
    PodHasNoNetwork { node: String },
    #[error("the pod has no address of the family of {0}; claim one that it has")]
    PodLacksFamily(IpAddr),
    #[error(
        "node {serving} has a pod, but neither a subnet nor a family of InternalIP in common with \
         {attracting}, which attracts the address"
    )]
    NodeOutOfReach { serving: String, attracting: String },
}
