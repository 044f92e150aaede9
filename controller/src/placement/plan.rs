//! The result of planning one address.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lodestone_api::{PortBlocks, Target};
use lodestone_proto::agent as proto;

use super::elected::Elected;
use super::shares::Draw;
use crate::cause::Cause;
use crate::object::Key;
use crate::view::{PodView, Port};

pub struct AddressPlan {
    pub address: Arc<proto::Address>,
    /// Absent while it is held and silent.
    pub serving: Option<Serving>,
}

#[derive(Default)]
pub struct Serving {
    pub workloads: Vec<Target>,
    /// Agents hear of these two once the PublicIP's status has them, so a new leader finds the same.
    pub elected: Option<Elected>,
    pub blocks: Option<PortBlocks>,
    /// Why a packet sent now might not be served.
    pub unready: Option<Cause>,
    pub draw: Draw,
    /// Why some of its endpoints get no traffic.
    pub shortage: Option<Cause>,
    /// A takeover that this plan is the first to follow.
    pub takeover: Option<Cause>,
    /// The nodes whose acknowledgements would change this plan.
    pub awaited: BTreeSet<String>,
    /// The revision that nodes must have to count towards readiness. Endpoints that come and go
    /// do not raise it, so they cause no writes.
    pub milestone: u64,
    /// The revision that first had the present holder and standbys.
    pub listed: u64,
    /// Some of the nodes that announce it over BGP.
    pub announcers: Vec<String>,
    /// The revision that nodes must have before it is announced over BGP.
    pub routed_since: Option<u64>,
    pub(super) staged: u64,
    /// Each port of the attached Services, and whether it has a ready endpoint.
    pub(super) ports: BTreeMap<Port, bool>,
    /// Those of them that the CNI serves.
    pub(super) delegated: Vec<Port>,
    /// The EgressIdentity that has it, and its generation.
    pub(super) identity: Option<(Key, Option<i64>)>,
}

impl Serving {
    /// The holder first.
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

    pub fn draw(&self) -> Option<&Draw> {
        Some(&self.serving.as_ref()?.draw)
    }

    pub fn identity(&self) -> Option<&Key> {
        Some(&self.serving.as_ref()?.identity.as_ref()?.0)
    }

    /// The nodes that get their first port blocks once the PublicIP's status has them.
    pub fn unsaved_first_grants(&self) -> impl Iterator<Item = &String> {
        let blocks = self.serving.iter().flat_map(|serving| &serving.blocks);
        let nodes = blocks.flat_map(|blocks| &blocks.granted).map(|grant| &grant.node);
        nodes.filter(|node| !has_grant(&self.address, node))
    }
}

pub fn has_grant(address: &proto::Address, node: &str) -> bool {
    address.grants.iter().any(|grant| grant.node == node)
}
