//! CPU per packet on the node that takes it from the router, when the pod is on another.

use std::net::IpAddr;

use anyhow::Result;
use lodestone_ebpf::tunnel;
use lodestone_tests::manifest::UDP_ECHO;
use lodestone_tests::{Family, Host};
use xtask::lab::Fabric;

use crate::frames::{arriving_at, mac, mac_in, request};
use crate::many_services::ManyServices;
use crate::report::Row;
use crate::side_by_side::{
    self, BACK, CASES, FAMILIES, FRONT, KUBE_PROXY, Measurement, Targets, Testbed, targets,
};
use crate::wire::{Load, Wire};

/// The largest frame that is tunnelled, which leaves room for the tunnel's headers.
const LARGEST_WRAPPED: usize = 1400;

pub async fn run(testbed: &Testbed) -> Result<Vec<Row>> {
    let mut rows = one_service(testbed, "XDP", &CASES)?;
    testbed.set_hook("tc").await;
    rows.extend(one_service(testbed, "TC", &CASES[..2])?);
    testbed.set_hook("auto").await;
    Ok(rows)
}

pub fn tunnelled(testbed: &Testbed) -> Result<Vec<Row>> {
    one_service(testbed, "encapsulated", &CASES[..2])
}

fn one_service(testbed: &Testbed, label: &str, cases: &[(usize, u32)]) -> Result<Vec<Row>> {
    measure(label, cases, |family| {
        (targets(&testbed.back, family, UDP_ECHO), testbed.back[1].pod.address(family))
    })
}

pub fn with_many_services(many: &ManyServices, mode: &str) -> Result<Vec<Row>> {
    measure(&format!("{mode}{}", many.label()), &many.cases(), |family| {
        (many.targets(family), many.pods[1].address(family))
    })
}

/// Measures each case. `targets_of` returns the targets of a family, and the address of the baseline's
/// pod.
fn measure(
    label: &str,
    cases: &[(usize, u32)],
    targets_of: impl Fn(Family) -> (Targets, IpAddr),
) -> Result<Vec<Row>> {
    let (mut wire, fabric) = (Wire::attach(&FRONT)?, Fabric::current());
    let cases = cases.iter().flat_map(|case| FAMILIES.map(|family| (*case, family)));
    let row = |((size, flows), (family, family_name)): (_, (Family, _))| {
        let (targets, pod) = targets_of(family);
        let size = if fabric == Fabric::Bgp { LARGEST_WRAPPED.min(size) } else { size };
        let destinations: Vec<_> = targets[0].iter().map(|target| target.ip()).collect();
        // Lodestone forwards the packet unchanged or encapsulated. kube-proxy translates it.
        let expected = if fabric == Fabric::Bgp {
            let router = FRONT.map(|node| mac_in(fabric.home_of(node), Host::Router));
            let wrapped = size + tunnel::overhead(family == Family::V6) as usize;
            let node = BACK[0].address(family);
            [arriving_at(router[0], &[node], wrapped), arriving_at(router[1], &[pod], size)]
        } else {
            [
                arriving_at(mac(BACK[0]), &destinations, size),
                arriving_at(mac(BACK[1]), &[pod], size),
            ]
        };
        let loads = [0, 1].map(|side| {
            let targets = targets[side].clone();
            let frame = Box::new(move |n| request(FRONT[side], &targets, n % flows, size));
            Load { nodes: vec![FRONT[side]], frame, expected: expected[side] }
        });
        side_by_side::forget_connections();
        let name = format!("steer, {label}, {family_name}, {size} B, {flows} flows");
        let (unit, baseline) = ("ns/packet", KUBE_PROXY);
        Measurement { name, unit, baseline, warm_up: flows, frames_per_unit: 1 }
            .take(&mut wire, &loads)
    };
    cases.map(row).collect()
}
