//! The inventory as metrics. No label has more values than there are addresses or claims.

use kube::ResourceExt;
use lodestone_api::condition::{ATTACHED, BOUND, READY, is_true};
use lodestone_api::{PublicIP, PublicIPClaim, PublicIPClass};
use lodestone_proto::blocks;
use lodestone_telemetry::metrics::{MetricFamily, Series};
use prometheus_client::metrics::MetricType::{Counter, Gauge};

use crate::cache::Inventory;
use crate::view::PublicIPExt;

pub fn families(inventory: &Inventory, takeovers: u64) -> Vec<MetricFamily> {
    let (classes, addresses) = (inventory.classes.values(), inventory.public_ips.values());
    let is_ready = |class: &PublicIPClass| {
        let ready = class.condition(READY).is_some_and(is_true);
        (vec![("class", class.name_any())], ready.into())
    };
    vec![
        (
            "address_held",
            Gauge,
            "Each PublicIP, and whose it is",
            addresses.clone().map(held).collect(),
        ),
        (
            "address_free_port_blocks",
            Gauge,
            "Blocks of 256 source ports that no node has",
            addresses.filter_map(free_blocks).collect(),
        ),
        (
            "class_addresses",
            Gauge,
            "A class's addresses by state",
            classes.clone().flat_map(usage).collect(),
        ),
        (
            "class_ready",
            Gauge,
            "Whether a class hands out addresses",
            classes.map(is_ready).collect(),
        ),
        (
            "claim_in_trouble",
            Gauge,
            "Claims that are not bound, or are attached and not served",
            inventory.claims.values().filter_map(in_trouble).collect(),
        ),
        (
            "failovers",
            Counter,
            "Addresses that a standby has taken over",
            vec![(Vec::new(), takeovers)],
        ),
    ]
}

/// The labels that identify an address. They match those of the agents' metrics.
fn identify(public_ip: &PublicIP) -> Vec<(&'static str, String)> {
    let claim = public_ip.claim_key().unwrap_or_default();
    vec![("address", public_ip.spec.address.clone()), ("claim", claim.to_string())]
}

fn held(public_ip: &PublicIP) -> Series {
    let more = vec![
        ("tenant", public_ip.claim_key().unwrap_or_default().namespace),
        ("class", public_ip.spec.class_name.clone()),
        ("phase", public_ip.phase().to_string()),
    ];
    ([identify(public_ip), more].concat(), 1)
}

fn free_blocks(public_ip: &PublicIP) -> Option<Series> {
    let granted: usize = public_ip.port_blocks()?.granted.iter().map(|one| one.blocks.len()).sum();
    Some((identify(public_ip), blocks::NUMBERS.len().saturating_sub(granted) as u64))
}

fn usage(class: &PublicIPClass) -> impl Iterator<Item = Series> {
    class.usage().flat_map(|(family, usage)| {
        let states = [
            ("bound", usage.bound.into()),
            ("released", usage.released.into()),
            ("reserved", usage.reserved.into()),
            ("free", usage.free.parse().unwrap_or(u64::MAX)),
        ];
        states.map(|(state, count)| {
            (
                vec![
                    ("class", class.name_any()),
                    ("family", family.into()),
                    ("state", state.into()),
                ],
                count,
            )
        })
    })
}

fn in_trouble(claim: &PublicIPClaim) -> Option<Series> {
    let ready = claim.condition(READY).filter(|ready| !is_true(ready))?;
    let name = format!("{}/{}", claim.namespace()?, claim.name_any());
    (!claim.is(BOUND) || claim.is(ATTACHED))
        .then(|| (vec![("claim", name), ("reason", ready.reason.clone())], 1))
}
