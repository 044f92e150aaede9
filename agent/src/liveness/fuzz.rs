//! Fuzzing the gossip: a frame is either refused, or lowers no incarnation.

use std::collections::BTreeMap;

use lodestone_ebpf::ProbeKey;
use lodestone_failover::liveness::{FailureDetector, ProbedSegment, Timers};
use proptest::prelude::*;
use proptest::sample::Index;

use super::gossip;
use crate::plan::NodeId;

const KEY: ProbeKey = ProbeKey([1, 2]);

fn incarnation() -> impl Strategy<Value = u64> {
    prop_oneof![0..8u64, any::<u64>(), Just(u64::MAX), Just(u64::MAX - 1)]
}

proptest! {
    #![proptest_config(ProptestConfig {
        failure_persistence: None,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn damaged_gossip_is_refused_and_signed_gossip_lowers_no_incarnation(
        frames in prop::collection::vec(
            (prop::collection::vec((1..7u64, incarnation()), 1..6), prop::option::of((any::<Index>(), 1..=255u8))),
            1..20,
        ),
    ) {
        let mut detector = FailureDetector::new(NodeId(1), Timers::DEFAULT, 0);
        let peers = (2..5).map(NodeId).collect();
        let segments = BTreeMap::from([(1, ProbedSegment { peers, has_gateway: true, is_routed: false })]);
        detector.configure(&(1..5).map(|id| (NodeId(id), 0)).collect(), &segments);
        for (incarnations, damage) in frames {
            let incarnations: Vec<_> = incarnations.into_iter().map(|(id, incarnation)| (NodeId(id), incarnation)).collect();
            let mut frame = gossip::encode(&KEY, &incarnations, 0).next().unwrap();
            if let Some((at, bits)) = damage {
                *at.get_mut(&mut frame) ^= bits;
            }
            let heard = gossip::decode(&KEY, &frame);
            prop_assert_eq!(heard.is_some(), damage.is_none());
            let before = detector.incarnations().clone();
            heard.inspect(|(incarnations, digest)| detector.on_gossip(incarnations, |own| gossip::digest(own) == *digest));
            (2..5).for_each(|id| detector.on_answer(1, NodeId(id)));
            (0..5).for_each(|_| drop(detector.next_round()));
            prop_assert!(detector.incarnations().keys().eq(before.keys()));
            prop_assert!(before.iter().all(|(node, incarnation)| detector.incarnations()[node] >= *incarnation));
        }
    }
}
