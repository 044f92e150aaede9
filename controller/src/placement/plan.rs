//! The result of planning one address.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lodestone_api::{PortBlocks, Target};
use lodestone_proto::agent as proto;

use super::elected::Elected;
use super::shares::PoolUsage;
use crate::cause::Cause;
use crate::object::Key;
use crate::view::{ExposedPort, PodView};

pub struct AddressPlan {
    pub address: Arc<proto::Address>,
    /// This is `None` while no workload has the address, which is then not announced.
    pub serving: Option<Serving>,
}

/// The plan of an address that some workload has.
#[derive(Default)]
pub struct Serving {
    pub workloads: Vec<Target>,
    /// Agents get `elected` and `blocks` only once the PublicIP's status has them, so that a new
    /// leader starts from what the agents have.
    pub elected: Option<Elected>,
    pub blocks: Option<PortBlocks>,
    /// Why a packet sent now might not be served.
    pub unready: Option<Cause>,
    pub pool_usage: PoolUsage,
    /// Why some of the address's endpoints get no traffic.
    pub shortage: Option<Cause>,
    /// The Event for a takeover, in the first plan that records it.
    pub takeover: Option<Cause>,
    /// The nodes whose acknowledgements would change this plan.
    pub awaited: BTreeSet<String>,
    /// The revision that nodes must acknowledge before the claim is Ready. Endpoints that come and
    /// go do not raise it, so they cause no status writes.
    pub required_revision: u64,
    /// The revision that first had the present holder and standbys.
    pub listed: u64,
    /// Some of the nodes that announce the address over BGP.
    pub announcers: Vec<String>,
    /// The revision that the pods' nodes must acknowledge before the address is announced over BGP.
    pub routed_since: Option<u64>,
    /// Whether it is yet to be announced by ARP or NDP, and must first be checked for conflicts.
    pub needs_a_check: bool,
    /// Whether another backend may answer for it too, as it is being switched.
    pub is_switching: bool,
    /// The revision that first had the address's ports and links.
    pub(super) staged: u64,
    /// Each port of the attached Services, and whether it has a ready endpoint.
    pub(super) ports: BTreeMap<ExposedPort, bool>,
    /// The ports that the CNI serves.
    pub(super) delegated: Vec<ExposedPort>,
    /// The EgressIdentity that has the address, and its generation.
    pub(super) identity: Option<(Key, Option<i64>)>,
}

impl Serving {
    /// The nodes that receive the address's traffic from the network, the holder first.
    pub fn attracting(&self) -> impl Iterator<Item = &String> {
        let holder = self.elected.as_ref().map(|elected| &elected.holder);
        holder.into_iter().chain(self.announcers.iter().filter(move |node| Some(*node) != holder))
    }
}

impl AddressPlan {
    /// Whether `pod` has the address by one-to-one NAT.
    pub fn is_one_to_one_with(&self, pod: &PodView) -> bool {
        self.address.pod.as_ref().is_some_and(|owner| owner.uid == pod.uid)
    }

    pub fn pool_usage(&self) -> Option<&PoolUsage> {
        Some(&self.serving.as_ref()?.pool_usage)
    }

    pub fn identity(&self) -> Option<&Key> {
        Some(&self.serving.as_ref()?.identity.as_ref()?.0)
    }

    /// The nodes whose first port blocks are planned, and not yet recorded in the PublicIP's
    /// status.
    pub fn unsaved_first_grants(&self) -> impl Iterator<Item = &String> {
        let blocks = self.serving.iter().flat_map(|serving| &serving.blocks);
        let nodes = blocks.flat_map(|blocks| &blocks.granted).map(|grant| &grant.node);
        nodes.filter(|node| !has_grant(&self.address, node))
    }
}

pub fn has_grant(address: &proto::Address, node: &str) -> bool {
    address.grants.iter().any(|grant| grant.node == node)
}
