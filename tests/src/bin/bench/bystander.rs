//! What Lodestone costs other traffic: the CPU for an unrelated packet until it enters the node's
//! stack, and the time that the node's own TCP takes.

use std::net::SocketAddr;

use anyhow::Result;
use lodestone_tests::{Family, Netns};

use crate::bulk;
use crate::frames::{arriving_at, mac, request};
use crate::report::Row;
use crate::side_by_side::{FAMILIES, FRONT, Measurement};
use crate::wire::{self, Load, Wire};

const SIZE: usize = 64;
const NO_AGENT: &str = "no agent";

pub fn run() -> Result<Vec<Row>> {
    let mut rows = packets()?;
    let ends = FRONT.map(|node| (Netns::from(node), node.address(Family::V4)));
    for (direction, flags) in [("to the node", &[][..]), ("from the node", &["--reverse"])] {
        let [ours, theirs] = bulk::transfers(ends, flags, |transfer| transfer.milliseconds)?;
        rows.push(Row::new(format!("bystander, TCP {direction}"), "ms/GB", ours, NO_AGENT, theirs));
    }
    let _attached = wire::pass_all_in_xdp(FRONT[1])?;
    let [ours, theirs] = bulk::transfers(ends, &[], |transfer| transfer.milliseconds)?;
    let (name, baseline) = ("bystander, TCP to the node".into(), "an empty XDP program");
    rows.push(Row::new(name, "ms/GB", ours, baseline, theirs));
    Ok(rows)
}

pub fn packets() -> Result<Vec<Row>> {
    let mut wire = Wire::attach(&FRONT)?;
    wire.sink_in_nodes()?;
    let measure = |(family, label)| {
        let loads = FRONT.map(|node| {
            let own = SocketAddr::new(node.address(family), 9);
            let frame = Box::new(move |number| request(node, &[own], number % 1000, SIZE));
            Load { nodes: vec![node], frame, expected: arriving_at(mac(node), &[own.ip()], SIZE) }
        });
        let name = format!("bystander, {label}");
        Measurement { name, unit: "ns/packet", baseline: NO_AGENT, warm_up: 0, frames_per_unit: 1 }
            .take(&mut wire, &loads)
    };
    FAMILIES.into_iter().map(measure).collect()
}
