//! CPU over the whole path, summed over the nodes: for a request and its reply on an established
//! flow, and for a short connection.

use std::net::SocketAddr;

use anyhow::Result;
use lodestone_tests::manifest::{TCP_ECHO, UDP_ECHO};
use lodestone_tests::{Family, Host, Netns};

use crate::frames::{SEGMENTS, client, reply_from, request, segment};
use crate::many_services::ManyServices;
use crate::report::Row;
use crate::side_by_side::{
    self, BACK, CASES, FAMILIES, FRONT, KUBE_PROXY, Measurement, NODES, Served, Sides, Targets,
    Testbed, UNTIL_OFFLOADED, targets,
};
use crate::wire::{BURST, Load, Wire};

fn placements(testbed: &Testbed) -> [(&str, &Sides<Served>); 2] {
    [("pod elsewhere", &testbed.back), ("pod on the attracting node", &testbed.front)]
}

fn attach(testbed: &Testbed) -> Result<Wire> {
    let mut wire = Wire::attach(&NODES)?;
    wire.reflect_in(testbed.front.iter().chain(&testbed.back).map(|one| Netns::from(&one.pod)))?;
    Ok(wire)
}

fn loads(
    targets: &Targets,
    frame: impl Fn(Host, &[SocketAddr], u32) -> Vec<u8> + Copy + Sync + 'static,
) -> Sides<Load> {
    [0, 1].map(|side| {
        let destinations = targets[side].clone();
        Load {
            nodes: vec![FRONT[side], BACK[side]],
            expected: reply_from(&destinations),
            frame: Box::new(move |number| frame(FRONT[side], &destinations, number)),
        }
    })
}

pub async fn established(testbed: &Testbed) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (is_fast, cases) in [(false, &CASES[..]), (true, &CASES[..2])] {
        testbed.set_fast_path(is_fast).await;
        let (mode, repeats) = if is_fast { ("fastPath, ", UNTIL_OFFLOADED / 2) } else { ("", 1) };
        for (placement, served) in placements(testbed) {
            let targets_of = |family| targets(served, family, UDP_ECHO);
            rows.extend(round_trips(
                testbed,
                &format!("{mode}{placement}"),
                (cases, repeats),
                targets_of,
            )?);
        }
    }
    testbed.set_fast_path(false).await;
    Ok(rows)
}

pub fn with_many_services(testbed: &Testbed, many: &ManyServices) -> Result<Vec<Row>> {
    round_trips(testbed, &many.label(), (&many.cases(), 1), |family| many.targets(family))
}

fn round_trips(
    testbed: &Testbed,
    label: &str,
    (cases, repeats): (&[(usize, u32)], u32),
    targets_of: impl Fn(Family) -> Targets,
) -> Result<Vec<Row>> {
    let mut wire = attach(testbed)?;
    let row = |((size, flows), (family, family_name)): ((usize, u32), _)| {
        side_by_side::forget_connections();
        let measurement = Measurement {
            name: format!("deliver, {label}, {family_name}, {size} B, {flows} flows"),
            unit: "ns/round trip",
            baseline: KUBE_PROXY,
            warm_up: repeats * flows,
            frames_per_unit: 1,
        };
        let frame = move |node, destinations: &[_], n| request(node, destinations, n % flows, size);
        measurement.take(&mut wire, &loads(&targets_of(family), frame))
    };
    cases.iter().flat_map(|case| FAMILIES.map(|family| (*case, family))).map(row).collect()
}

pub fn connections(testbed: &Testbed) -> Result<Vec<Row>> {
    let mut wire = attach(testbed)?;
    let row = |((placement, served), (family, family_name))| {
        side_by_side::forget_connections();
        // A burst is one step of many connections, so each step gets its reply before the next.
        let frame = move |node, destinations: &[_], number| {
            let (burst, position) = (number / BURST, number % BURST);
            let client = client(family, burst / SEGMENTS * BURST + position);
            segment(node, client, destinations[0], burst % SEGMENTS)
        };
        let measurement = Measurement {
            name: format!("connect, {placement}, {family_name}"),
            unit: "ns/connection",
            baseline: KUBE_PROXY,
            warm_up: 0,
            frames_per_unit: SEGMENTS,
        };
        measurement.take(&mut wire, &loads(&targets(served, family, TCP_ECHO), frame))
    };
    let cases =
        placements(testbed).into_iter().flat_map(|one| FAMILIES.map(|family| (one, family)));
    cases.map(row).collect()
}
