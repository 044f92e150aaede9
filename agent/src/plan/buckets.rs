//! Which node owns each hash bucket of a port. Every node works out the same answer.
//!
//! Each bucket ranks the nodes by a hash, and each node takes a share in proportion to its ready
//! endpoints. A stable matching of the two moves few buckets when either changes, and unlike
//! plain rendezvous hashing it keeps the shares exact.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use lodestone_ebpf::{BUCKETS_PER_PAGE, mix};

use super::NodeId;

/// This many buckets keep an endpoint's share within about 6% of fair, up to `MAX_PAGES`.
const BUCKETS_PER_ENDPOINT: usize = 16;
const MAX_PAGES: usize = 32;

/// A node that has endpoints, and how many of them are ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
    pub id: NodeId,
    pub ready: usize,
    pub lost: bool,
}

/// Returns each bucket's owner as an index into `members`. The buckets fill whole pages, and there
/// are none if there are no members.
pub fn owners(members: &[Member]) -> Vec<usize> {
    // Lost nodes count, so that losing one does not change the number of pages.
    let ready: usize = members.iter().map(|member| member.ready).sum();
    let pages = match members.len() {
        0 => 0,
        1 => 1,
        _ => (ready * BUCKETS_PER_ENDPOINT).div_ceil(BUCKETS_PER_PAGE).next_power_of_two(),
    };
    let buckets = pages.min(MAX_PAGES) * BUCKETS_PER_PAGE;
    let shares = shares(members, buckets);

    // Each node keeps the buckets that rank it highest, and sends the rest to their next choice.
    let mut kept = vec![BinaryHeap::new(); members.len()];
    for mut bucket in 0..buckets {
        let mut refused_by = None;
        let is_eligible = |index: usize| shares[index] > 0;
        while let Some(node) = best_below(members, bucket, refused_by, is_eligible) {
            kept[node].push(Reverse((rank_in(bucket, members[node].id), bucket)));
            if kept[node].len() <= shares[node] {
                break;
            }
            let Some(Reverse((_, weakest))) = kept[node].pop() else { break };
            (bucket, refused_by) = (weakest, Some(&members[node]));
        }
    }
    let mut owners = vec![0; buckets];
    for (node, kept) in kept.into_iter().enumerate() {
        kept.into_iter().for_each(|Reverse((_, bucket))| owners[bucket] = node);
    }
    owners
}

/// Returns the first node of a bucket's daisy chain other than `current`, and the node after
/// `current`, which need not be a member. Lost nodes and live nodes form separate chains, and
/// `lost` picks one. A chain starts at the bucket's first choice, which is the likeliest earlier
/// owner. The order of two nodes depends on nothing else, as nodes may disagree about who is a
/// member and who is lost.
pub fn chain_hops(
    members: &[Member],
    bucket: usize,
    current: NodeId,
    lost: bool,
) -> [Option<usize>; 2] {
    let is_eligible = |index: usize| members[index].id != current && members[index].lost == lost;
    let current = Member { id: current, ready: 0, lost };
    [None, Some(&current)].map(|limit| best_below(members, bucket, limit, is_eligible))
}

fn rank_in(bucket: usize, node: NodeId) -> (u64, NodeId) {
    (mix(mix(node.0, bucket as u64), 0), node)
}

fn best_below(
    members: &[Member],
    bucket: usize,
    limit: Option<&Member>,
    is_eligible: impl Fn(usize) -> bool,
) -> Option<usize> {
    let rank = |member: &Member| (!member.lost, rank_in(bucket, member.id));
    let limit = limit.map(rank);
    (0..members.len())
        .filter(|index| is_eligible(*index))
        .map(|index| (rank(&members[index]), index))
        .filter(|(rank, _)| limit.is_none_or(|limit| *rank < limit))
        .max()
        .map(|(_, index)| index)
}

/// Divides the buckets by the largest remainder method, weighted by ready endpoints on live nodes.
/// If there are none, those on lost nodes count. If nothing is ready at all, the nodes share
/// equally, so that open flows are still found.
fn shares(members: &[Member], buckets: usize) -> Vec<usize> {
    let weights: [fn(&Member) -> usize; 3] =
        [|m| if m.lost { 0 } else { m.ready }, |m| m.ready, |m| usize::from(!m.lost)];
    let weight = weights.into_iter().find(|weight| members.iter().any(|m| weight(m) > 0));
    let weight = |index: usize| weight.map_or(1, |weight| weight(&members[index]));
    let total: usize = (0..members.len()).map(weight).sum();
    let mut shares: Vec<_> = (0..members.len()).map(|i| weight(i) * buckets / total).collect();
    let mut order: Vec<_> = (0..members.len()).collect();
    order.sort_by_key(|&index| Reverse((weight(index) * buckets % total, members[index].id)));
    let spare = buckets - shares.iter().sum::<usize>();
    order.into_iter().take(spare).for_each(|index| shares[index] += 1);
    shares
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn members(ready: &[usize]) -> Vec<Member> {
        let member =
            |(n, &ready)| Member { id: NodeId::of(&format!("node{n}")), ready, lost: false };
        ready.iter().enumerate().map(member).collect()
    }

    #[test]
    fn one_more_node_moves_little_more_than_its_share() {
        for count in 1..15 {
            let before = owners(&members(&vec![1; count]));
            let after = owners(&members(&vec![1; count + 1]));
            let moved = before.iter().zip(&after).filter(|(a, b)| a != b).count();
            let share = BUCKETS_PER_PAGE / (count + 1);
            assert!(moved <= share + BUCKETS_PER_PAGE / 6, "{moved} moved for node {count}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 32, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn shares_follow_ready_endpoints(ready in prop::collection::vec(0..6usize, 1..12)) {
            let total: usize = ready.iter().sum();
            prop_assume!(total > 0);
            let owners = owners(&members(&ready));
            for (node, ready) in ready.into_iter().enumerate() {
                let owned = owners.iter().filter(|owner| **owner == node).count();
                let fair = owners.len() * ready;
                prop_assert!((fair / total..=fair.div_ceil(total)).contains(&owned));
            }
        }

        #[test]
        fn the_order_of_members_does_not_matter(ready in prop::collection::vec(0..4usize, 1..9)) {
            let ids = |members: &[Member]| -> Vec<_> {
                owners(members).into_iter().map(|owner| members[owner].id).collect()
            };
            let mut members = members(&ready);
            let forward = ids(&members);
            members.reverse();
            prop_assert_eq!(forward, ids(&members));
        }

        #[test]
        fn a_daisy_chain_visits_each_other_node_once(ready in prop::collection::vec(0..4usize, 1..9)) {
            let members = members(&ready);
            for (bucket, owner) in owners(&members).into_iter().enumerate() {
                let chain_hops = |current: usize| chain_hops(&members, bucket, members[current].id, false);
                let list = std::iter::successors(chain_hops(owner)[0], |current| chain_hops(*current)[1]);
                let mut visited: Vec<_> = list.take(99).filter(|node| *node != owner).collect();
                visited.push(owner);
                visited.sort_unstable();
                prop_assert_eq!(visited, (0..members.len()).collect::<Vec<_>>());
            }
        }
    }
}
