//! What this node does for one public address, apart from its ports.

use bytemuck::Zeroable;
use lodestone_ebpf::{AddressMode, Blocks, Ip, NodeSlot, PublicAddress};
use lodestone_failover::succession;

use super::egress_route::PublicSegment;
use super::{AddressProblem, NodeId, PlanInputs, egress_route, links};
use crate::desired::{DesiredAddress, DesiredNode, ServiceBackend};

pub struct AddressPlan {
    /// The map entry, whose `counters` the programmer fills in.
    pub entry: PublicAddress,
    pub blocks: Option<Blocks>,
    pub attraction: Attraction,
    pub segment: Option<PublicSegment>,
    pub problem: Option<AddressProblem>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Attraction {
    #[default]
    Elsewhere,
    Here {
        link: u32,
        as_standby: bool,
    },
    /// This node should attract the address, but has no link for it.
    Impossible(AddressProblem),
}

impl Attraction {
    pub fn link(&self) -> Option<u32> {
        if let Self::Here { link, .. } = self { Some(*link) } else { None }
    }
}

pub fn attraction(inputs: &PlanInputs, ip: Ip, address: &DesiredAddress) -> Attraction {
    let Some(l2) = &address.l2 else { return Attraction::Elsewhere };
    let is_candidate =
        l2.holder == inputs.node || l2.standbys.iter().any(|s| s.node == inputs.node);
    if !is_candidate
        || succession::holder(l2, |node| inputs.incarnation_of(node)) != Some(inputs.node)
    {
        return Attraction::Elsewhere;
    }
    match links::attracting(inputs.hooked, ip.into(), &l2.interfaces) {
        Ok(link) => Attraction::Here { link: link.index, as_standby: l2.holder != inputs.node },
        Err(problem) => Attraction::Impossible(problem),
    }
}

pub fn plan(inputs: &PlanInputs, ip: Ip, address: &DesiredAddress) -> AddressPlan {
    let attraction = attraction(inputs, ip, address);
    let mut entry =
        PublicAddress { attracted_on: attraction.link().unwrap_or(0), ..PublicAddress::zeroed() };
    let mut problem = match &attraction {
        Attraction::Elsewhere => None,
        Attraction::Here { .. } => out_of_reach(inputs, address),
        Attraction::Impossible(problem) => Some(problem.clone()),
    };
    if address.is_attached() {
        entry.mode =
            if address.pod.is_some() { AddressMode::ONE_TO_ONE } else { AddressMode::PORTS };
    }
    if let Some(pod) = &address.pod {
        entry.node = inputs.slot_of(&pod.node).unwrap_or(NodeSlot::NONE);
        if entry.node == NodeSlot::THIS_NODE {
            match network_of(inputs, &pod.uid, ip) {
                Ok(found) => (entry.pod_link, entry.pod) = found,
                Err(why) => problem = Some(why),
            }
        }
    }

    let segment = egress_route::segment(inputs, ip, address);
    egress_route::plan(inputs, ip, address, segment, &mut entry);
    let is_external_here =
        |backend: &ServiceBackend| backend.endpoint.is_external != 0 && backend.node == inputs.node;
    entry.has_external = address.backends().any(is_external_here).into();

    entry.has_fast_path = address.has_fast_path.into();

    let granted = address.blocks_of(inputs.node);
    let blocks = (!granted.is_empty()).then(|| {
        let mut blocks = Blocks::zeroed();
        for (number, block) in blocks.numbers.iter_mut().zip(granted) {
            (*number, blocks.count) = (*block, blocks.count + 1);
        }
        blocks
    });
    AddressPlan { entry, blocks, attraction, segment, problem }
}

fn network_of(inputs: &PlanInputs, uid: &str, public: Ip) -> Result<(u32, Ip), AddressProblem> {
    // A pod briefly has two sandboxes while its sandbox is recreated.
    let newest = inputs.sandboxes.iter().rfind(|(_, sandbox)| sandbox.pod.uid == uid);
    let (link, sandbox) =
        newest.ok_or_else(|| AddressProblem::PodHasNoNetwork { node: inputs.node.into() })?;
    let own = sandbox.pod.addresses.iter().find(|ip| ip.is_ipv4() == public.is_v4());
    let own = own.ok_or(AddressProblem::PodLacksFamily(public.into()))?;
    Ok((*link, (*own).into()))
}

fn out_of_reach(inputs: &PlanInputs, address: &DesiredAddress) -> Option<AddressProblem> {
    let own = &inputs.desired.nodes.get(inputs.node)?.addresses;
    let node = address.serving_nodes().find(|node| {
        let has_no_path = |peer: &DesiredNode| {
            links::tunnel_addresses(own, &peer.addresses).iter().all(Ip::is_unset)
                && !links::is_neighbour(inputs.hooked, NodeId::of(node), &peer.host)
        };
        *node != inputs.node && inputs.desired.nodes.get(*node).is_some_and(has_no_path)
    })?;
    Some(AddressProblem::NodeOutOfReach { serving: node.clone(), attracting: inputs.node.into() })
}
