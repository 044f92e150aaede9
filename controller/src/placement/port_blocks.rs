//! Shares an identity's source ports among nodes, in blocks. A node's blocks are never reordered or
//! taken away while it has a pod of the identity, since open connections use them.

use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;

use lodestone_api::{PortBlocks, PortGrant, Reason};
use lodestone_proto::blocks::NUMBERS;

use crate::cause::Cause;

/// How many blocks a node gets at first, while more than half are free. After that it gets one.
const FIRST_GRANT: usize = 4;
/// This many blocks are kept for first grants, so that busy nodes cannot shut out new ones.
const RESERVE: usize = 32;

/// Updates the `recorded` blocks for the `nodes` that have pods. `demand` gives the total number of
/// blocks that a node has asked for.
pub fn grant(
    recorded: Option<&PortBlocks>,
    nodes: &BTreeSet<&String>,
    demand: impl Fn(&str) -> usize,
) -> PortBlocks {
    let PortBlocks { mut granted, mut released } = recorded.cloned().unwrap_or_default();
    let idle = granted.extract_if(.., |grant| !nodes.contains(&grant.node));
    released.extend(idle.flat_map(|grant| grant.blocks));
    let used: BTreeSet<_> =
        granted.iter().flat_map(|grant| &grant.blocks).chain(&released).collect();
    let unused = NUMBERS.filter(|block| !used.contains(block));
    let mut free: VecDeque<_> = unused.chain(released.iter().copied()).collect();

    let served: BTreeSet<_> = granted.iter().map(|grant| grant.node.clone()).collect();
    for node in nodes.iter().filter(|node| !served.contains(**node)).take(free.len()) {
        let count = if free.len() > NUMBERS.len() / 2 { FIRST_GRANT } else { free.len().min(1) };
        granted.push(PortGrant { node: (*node).clone(), blocks: free.drain(..count).collect() });
    }
    granted.retain(|grant| !grant.blocks.is_empty());
    for grant in &mut granted {
        let wanted = demand(&grant.node).saturating_sub(grant.blocks.len());
        grant.blocks.extend(free.drain(..wanted.min(free.len().saturating_sub(RESERVE))));
    }
    released.retain(|block| free.contains(block));
    PortBlocks { granted, released }
}

/// Whether only the reserve is left, so that no node can get more blocks than it has.
pub fn is_exhausted(blocks: &PortBlocks) -> bool {
    blocks.granted.iter().map(|grant| grant.blocks.len()).sum::<usize>() + RESERVE >= NUMBERS.len()
}

pub fn exhausted(ip: IpAddr) -> Cause {
    let message = format!(
        "The source ports of {ip} are shared out, so a node that runs short drops new connections. \
         Split the pods over several EgressIdentities and claims."
    );
    Cause::new(Reason::PortsExhausted, message)
}
