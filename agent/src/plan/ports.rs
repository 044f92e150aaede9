//! The map entries for one address's ports, on this node.

use std::collections::{BTreeMap, BTreeSet};

use bytemuck::Zeroable;
use lodestone_ebpf::{
    BUCKETS_PER_PAGE, ChainHop, ChainPage, Endpoint, Flow, Frontend, FrontendKey, Ip, NodeSlot,
    PrefixKey, Protocol, Tick, Tuple, mix,
};
use lodestone_failover::succession::is_lost;

use super::buckets::{self, Member};
use super::{NodeId, PlanInputs};
use crate::desired::{DesiredAddress, ServicePort};

/// A port has at least a page of buckets and a page of daisy chains.
const ENTRIES_OF_A_PORT: usize = 2;

/// A plan that is made a few ports at a time.
#[derive(Default)]
pub struct PortPlan {
    pub entries: PortEntries,
    /// How many of the address's ports are in `entries`.
    planned: usize,
    known: BTreeMap<Vec<Member>, Buckets>,
}

#[derive(Default)]
pub struct PortEntries {
    pub frontends: BTreeMap<FrontendKey, Frontend>,
    pub chains: BTreeMap<FrontendKey, ChainPage>,
    pub ready: BTreeMap<FrontendKey, Endpoint>,
    pub listed: BTreeMap<Tuple, u8>,
    pub sources: BTreeMap<PrefixKey, u8>,
    /// Whether an endpoint was left out because a different pod has its address.
    pub lacks_a_pod: bool,
}

/// The entries that the maps hold at present.
pub struct WrittenPorts<'a> {
    pub frontends: &'a BTreeMap<FrontendKey, Frontend>,
    pub chains: &'a BTreeMap<FrontendKey, ChainPage>,
    pub ready: &'a BTreeMap<FrontendKey, Endpoint>,
}

pub struct PortPlanner<'a> {
    pub inputs: &'a PlanInputs<'a>,
    pub written: WrittenPorts<'a>,
    /// The [`pod_digest`](lodestone_proto::pod_digest) of the pod that has each local address.
    pub owners: &'a BTreeMap<Ip, u64>,
    pub now: Tick,
}

/// The buckets of one set of nodes, computed once because most ports of an address share them.
struct Buckets {
    owners: Vec<NodeSlot>,
    /// The first and next node of each bucket's daisy chain. Empty if only one node has endpoints.
    chain_hops: Vec<[NodeSlot; 2]>,
    lost_chain_hops: [NodeSlot; 2],
}

impl Buckets {
    fn new(members: &[Member], slots: &[NodeSlot], this_node: NodeId) -> Self {
        let slot = |member: Option<usize>| member.map_or(NodeSlot::NONE, |index| slots[index]);
        let chain_hops =
            |bucket, lost| buckets::chain_hops(members, bucket, this_node, lost).map(slot);
        let mut owners = Vec::from_iter(buckets::owners(members).into_iter().map(|at| slots[at]));
        owners.resize(owners.len().max(BUCKETS_PER_PAGE), NodeSlot::NONE);
        // A node with no endpoint needs chains too, as others may learn of its endpoint before it
        // does.
        let chained = if members.len() > 1 { owners.len() } else { 0 };
        let lists = (0..chained).map(|bucket| chain_hops(bucket, false)).collect();
        Self { owners, chain_hops: lists, lost_chain_hops: chain_hops(0, true) }
    }
}

impl PortPlanner<'_> {
    /// Plans further ports until `budget`, which counts map entries, runs out. Returns whether the
    /// plan is complete.
    pub fn advance(
        &self,
        PortPlan { entries, planned, known }: &mut PortPlan,
        ip: Ip,
        address: &DesiredAddress,
        counters: u32,
        budget: &mut usize,
    ) -> bool {
        for port in &address.ports[*planned..] {
            if *budget == 0 {
                return false;
            }
            let cost = ENTRIES_OF_A_PORT + port.backends.len() + port.source_ranges.len();
            (*planned, *budget) = (*planned + 1, budget.saturating_sub(cost));
            let key = FrontendKey::new(ip, port.port, port.protocol);
            self.add_port(entries, key, port, known);
            let list = port.sources.name(port.protocol, port.port);
            let key = |network| super::pods::key(counters, network).in_list(list);
            entries.sources.extend(port.source_ranges.iter().map(|network| (key(network), 1)));
        }
        if !address.grants.is_empty() {
            let mut page = Frontend::zeroed();
            for (node, blocks) in &address.grants {
                let slot = self.inputs.slot_of(node).unwrap_or(NodeSlot::NONE);
                blocks.iter().for_each(|block| page.owners[usize::from(*block)] = slot);
            }
            entries.frontends.insert(FrontendKey::of_blocks(ip), page);
        }
        true
    }

    fn add_port(
        &self,
        entries: &mut PortEntries,
        key: FrontendKey,
        port: &ServicePort,
        known: &mut BTreeMap<Vec<Member>, Buckets>,
    ) {
        // A pod may be listed twice while EndpointSlices are rebalanced.
        let mut by_node = BTreeMap::<_, (BTreeSet<_>, BTreeSet<_>)>::new();
        for backend in &port.backends {
            let Some(slot) = self.inputs.slot_of(&backend.node) else { continue };
            let owner =
                self.owners.get(&backend.endpoint.ip).filter(|_| slot == NodeSlot::THIS_NODE);
            if backend.pod != 0 && owner.is_some_and(|owner| *owner != backend.pod) {
                entries.lacks_a_pod = true;
                continue;
            }
            let (listed, ready) = by_node.entry((slot, &backend.node)).or_default();
            listed.insert(backend.endpoint);
            ready.extend(backend.ready.then_some(backend.endpoint));
        }
        let slots: Vec<_> = by_node.keys().map(|(slot, _)| *slot).collect();
        let members = by_node.iter().map(|((_, node), (_, ready))| Member {
            id: NodeId::of(node),
            ready: ready.len(),
            lost: is_lost(self.inputs.incarnation_of(node)),
        });
        let buckets = known.entry(members.collect()).or_insert_with_key(|members| {
            Buckets::new(members, &slots, NodeId::of(self.inputs.node))
        });
        // The chain visits lost nodes too, so that a node that is only briefly lost keeps its
        // connections. With UDP or affinity, new flows also travel the chain, and must not be sent
        // to a dead node.
        let visits_lost_nodes = port.protocol != Protocol::UDP && port.affinity_seconds == 0;
        let pages = buckets.owners.as_chunks::<BUCKETS_PER_PAGE>().0;

        let this_node = slots.iter().position(|slot| *slot == NodeSlot::THIS_NODE);
        let (listed, ready) =
            this_node.and_then(|index| by_node.into_values().nth(index)).unwrap_or_default();
        entries.listed.extend(
            listed.iter().map(|pod| (Tuple::listing(&key, *pod), ready.contains(pod).into())),
        );
        entries.ready.extend((0..).zip(&ready).map(|(index, pod)| (key.at(index), *pod)));
        let last_resort =
            self.written.ready.get(&key).filter(|pod| ready.is_empty() && listed.contains(pod));
        entries.ready.extend(last_resort.map(|pod| (key, *pod)));

        for (page, owners) in pages.iter().enumerate() {
            let frontend = Frontend {
                page_mask: pages.len() as u32 - 1,
                local_set: hash_of(&listed),
                local_ready: ready.len() as u32,
                affinity_seconds: port.affinity_seconds,
                keeps_local: port.local.into(),
                is_delegated: port.is_delegated.into(),
                sources: port.sources,
                owners: *owners,
            };
            let key = key.at(page as u32);
            if let Some(chain_hops) = buckets.chain_hops.chunks(BUCKETS_PER_PAGE).nth(page) {
                let mut page = self.chain_page(key, &frontend, chain_hops);
                if visits_lost_nodes {
                    let [first, next] = buckets.lost_chain_hops;
                    page.lost = ChainHop::new(first, next, false);
                }
                entries.chains.insert(key, page);
            }
            entries.frontends.insert(key, frontend);
        }
    }

    fn chain_page(
        &self,
        key: FrontendKey,
        frontend: &Frontend,
        chain_hops: &[[NodeSlot; 2]],
    ) -> ChainPage {
        let first = self.written.frontends.get(&key.at(0));
        let rehashed = first.is_some_and(|first| {
            first.page_mask != frontend.page_mask
                || (first.affinity_seconds == 0) != (frontend.affinity_seconds == 0)
        });
        let before = self.written.frontends.get(&key);
        let pending = self.written.chains.get(&key).filter(|page| self.now <= page.moved_until);

        let mut moved_until = pending.map_or(Tick(0), |page| page.moved_until);
        let hops = std::array::from_fn(|index| {
            let ours = frontend.owners[index] == NodeSlot::THIS_NODE;
            let was_a_peers = before.is_some_and(|page| page.owners[index] >= NodeSlot::FIRST_PEER);
            let arrives = ours && (rehashed || was_a_peers);
            if arrives {
                moved_until = self.now.after(Flow::UDP_IDLE_SECONDS.max(frontend.affinity_seconds));
            }
            let arrived = ours && pending.is_some_and(|page| page.hops[index].moved());
            let [first, next] = chain_hops[index];
            ChainHop::new(first, next, arrives || arrived)
        });
        ChainPage { moved_until, hops, lost: ChainHop::NOWHERE }
    }
}

/// The hash is zero only if there are no endpoints.
fn hash_of(endpoints: &BTreeSet<Endpoint>) -> u32 {
    let words = endpoints.iter().flat_map(|pod| [pod.ip.0[0], pod.ip.0[1], pod.port.0.into()]);
    (words.fold(1, mix) as u32).max(1) * u32::from(!endpoints.is_empty())
}
