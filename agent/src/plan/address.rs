//! What this node does for one public address, apart from its ports.

use bytemuck::Zeroable;
use lodestone_ebpf::{AddressMode, Blocks, Ip, NodeSlot, PublicAddress};
use lodestone_failover::succession;

use super::way_out::Segment;
use super::{World, links, way_out};
use crate::desired::{Address, Backend, Node};

pub struct Plan {
    /// With no counters yet.
    pub entry: PublicAddress,
    pub blocks: Option<Blocks>,
    pub attraction: Attraction,
    pub segment: Option<Segment>,
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Attraction {
    #[default]
    Elsewhere,
    Here {
        link: u32,
        as_standby: bool,
    },
    /// It should be here, but there is no link for it.
    Impossible(String),
}

impl Attraction {
    pub fn link(&self) -> Option<u32> {
        if let Self::Here { link, .. } = self { Some(*link) } else { None }
    }
}

pub fn attraction(world: &World, ip: Ip, address: &Address) -> Attraction {
    let Some(l2) = &address.l2 else { return Attraction::Elsewhere };
    let is_candidate = l2.holder == world.node || l2.standbys.iter().any(|s| s.node == world.node);
    if !is_candidate
        || succession::holder(l2, |node| world.incarnation_of(node)) != Some(world.node)
    {
        return Attraction::Elsewhere;
    }
    match links::attracting(world.hooked, ip.into(), &l2.interfaces) {
        Ok(link) => Attraction::Here { link: link.index, as_standby: l2.holder != world.node },
        Err(problem) => Attraction::Impossible(problem),
    }
}

pub fn plan(world: &World, ip: Ip, address: &Address) -> Plan {
    let attraction = attraction(world, ip, address);
    let mut entry =
        PublicAddress { attracted_on: attraction.link().unwrap_or(0), ..PublicAddress::zeroed() };
    let mut problem = match &attraction {
        Attraction::Elsewhere => None,
        Attraction::Here { .. } => out_of_reach(world, address),
        Attraction::Impossible(problem) => Some(problem.clone()),
    };
    if address.is_attached() {
        entry.mode =
            if address.pod.is_some() { AddressMode::ONE_TO_ONE } else { AddressMode::PORTS };
    }
    if let Some(pod) = &address.pod {
        entry.node = world.slot_of(&pod.node).unwrap_or(NodeSlot::NONE);
        if entry.node == NodeSlot::THIS_NODE {
            match network_of(world, &pod.uid, ip) {
                Ok(found) => (entry.pod_link, entry.pod) = found,
                Err(why) => problem = Some(why),
            }
        }
    }

    let segment = way_out::segment(world, ip, address);
    way_out::plan(world, ip, address, segment, &mut entry);
    let is_external_here =
        |backend: &Backend| backend.endpoint.is_external != 0 && backend.node == world.node;
    entry.has_external = address.backends().any(is_external_here).into();

    entry.has_fast_path = address.has_fast_path.into();

    let granted = address.blocks_of(world.node);
    let blocks = (!granted.is_empty()).then(|| {
        let mut blocks = Blocks::zeroed();
        for (number, block) in blocks.numbers.iter_mut().zip(granted) {
            (*number, blocks.count) = (*block, blocks.count + 1);
        }
        blocks
    });
    Plan { entry, blocks, attraction, segment, problem }
}

fn network_of(world: &World, uid: &str, public: Ip) -> Result<(u32, Ip), String> {
    // A pod has two for a moment when its sandbox is made again.
    let newest = world.sandboxes.iter().rfind(|(_, sandbox)| sandbox.pod.uid == uid);
    let (link, sandbox) =
        newest.ok_or_else(|| format!("the pod has no network on {} yet", world.node))?;
    let own = sandbox.pod.addresses.iter().find(|ip| ip.is_ipv4() == public.is_v4());
    let own = own.ok_or_else(|| {
        format!("the pod has no address of the family of {public:?}; claim one that it has")
    })?;
    Ok((*link, (*own).into()))
}

fn out_of_reach(world: &World, address: &Address) -> Option<String> {
    let own = &world.desired.nodes.get(world.node)?.addresses;
    let node = address.serving_nodes().find(|node| {
        let has_no_way = |peer: &Node| {
            links::tunnel_addresses(own, &peer.addresses).iter().all(Ip::is_unset)
                && links::ways_to(world.hooked, super::NodeId::of(node), &peer.host)
                    .next()
                    .is_none()
        };
        *node != world.node && world.desired.nodes.get(*node).is_some_and(has_no_way)
    })?;
    Some(format!(
        "node {node} has a pod, but neither a subnet nor a family of InternalIP in common with {}, \
         which attracts the address",
        world.node
    ))
}
