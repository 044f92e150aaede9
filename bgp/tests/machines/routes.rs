//! What the router's table comes to hold.

use std::collections::BTreeMap;
use std::sync::Arc;

use lodestone_bgp::{Attributes, Config, Failure};
use proptest::prelude::*;

use crate::router::*;

#[test]
fn ten_thousand_routes_are_packed_and_end_of_rib_comes_last() {
    let mut router = Router::new(config());
    (0..10_000).for_each(|number| router.rib.set(prefix(number), tagged(1)));
    router.establish(&[IPV4, IPV6, AS_64500]);

    assert_eq!((router.table.len(), router.rib.announced()), (10_000, 10_000));
    let ends: Vec<_> = router.updates().map(|update| update.end_of_rib().is_some()).collect();
    // A message holds about 800 routes of IPv4, or 230 of IPv6.
    assert_eq!(ends, [vec![false; 7 + 22], vec![true; 2]].concat());
}

#[test]
fn the_longest_attributes_leave_room_for_routes() {
    let mut router = Router::established();
    let (communities, large_communities) = (vec![7; 5_000], vec![[1, 2, 3]; 5_000]);
    let attributes =
        Arc::new(Attributes { communities, large_communities, local_preference: None });
    (0..2_000).for_each(|number| router.rib.set(prefix(number), Some(attributes.clone())));
    router.read_all();
    assert_eq!(router.table.len(), 2_000);
}

#[test]
fn an_old_router_gets_a_four_byte_asn_in_as4_path() {
    let mut router = Router::new(Config { local_asn: 4_200_000_000, ..config() });
    router.four_byte_asns = false;
    router.establish(&[IPV4]);
    router.rib.set(prefix(2), Some(Arc::default()));
    router.wait(0).unwrap();
    let attributes: [&[u8]; 4] = [
        &[0x40, 1, 1, 0],
        &[0x40, 2, 4, 2, 1, 0x5b, 0xa0],
        &[0x40, 3, 4, 192, 0, 2, 11],
        &[0xc0, 17, 6, 2, 1, 0xfa, 0x56, 0xea, 0],
    ];
    assert_eq!(router.session.output(), update(&[], &attributes.concat(), &[32, 198, 18, 0, 2]));
}

#[test]
fn a_route_refresh_repeats_one_family() {
    let mut router = Router::established();
    (0..4).for_each(|number| router.rib.set(prefix(number), tagged(1)));
    router.read_all();
    router.table.clear();
    router.send(&message(5, &[0, 2, 0, 1])).unwrap();
    router.read_all();
    assert!(router.table.keys().eq(&[prefix(1), prefix(3)]));
}

#[test]
fn a_router_that_stops_reading_costs_bounded_memory_and_is_dropped() {
    let mut router = Router::established();
    for round in 0..48 {
        (0..5_000).for_each(|number| router.rib.set(prefix(number), tagged(round)));
        router.send(&[keepalive(), message(5, &[0, 1, 0, 1])].concat()).unwrap();
        router.wait(10).unwrap();
        assert!(router.session.output().len() <= 20 << 10);
    }
    assert_eq!(router.wait(10), Err(Failure::NotReading));
}

#[derive(Clone, Debug)]
enum Step {
    Set(u16, Option<u32>),
    Read(usize),
    Refresh(u8),
    Reconnect,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        12 => (0..12u16, proptest::option::of(1..4u32)).prop_map(|(n, tag)| Step::Set(n, tag)),
        6 => (0..150usize).prop_map(Step::Read),
        1 => (1..3u8).prop_map(Step::Refresh),
        1 => Just(Step::Reconnect),
    ]
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn the_table_ends_as_desired_however_slowly_it_is_read(steps in prop::collection::vec(step(), 0..80)) {
        let (mut router, mut desired) = (Router::established(), BTreeMap::new());
        for step in steps {
            match step {
                Step::Set(number, tag) => {
                    router.rib.set(prefix(number), tag.and_then(tagged));
                    desired.remove(&prefix(number));
                    desired.extend(tag.map(|tag| (prefix(number), tag)));
                }
                Step::Read(limit) => _ = router.read(limit),
                Step::Refresh(afi) => router.send(&message(5, &[0, afi, 0, 1])).unwrap(),
                Step::Reconnect => {
                    let rib = router.rib;
                    router = Router::new(config());
                    router.rib = rib;
                    router.send(&[open(&[IPV4, IPV6, AS_64500]), keepalive()].concat()).unwrap();
                }
            }
        }
        router.read_all();
        prop_assert!(router.session.has_sent(&router.rib));
        prop_assert_eq!(router.rib.announced(), desired.len());
        prop_assert_eq!(router.table, desired);
    }
}
