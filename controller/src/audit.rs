//! Builds the audit log's records of who had which address. Each record travels with the write to
//! the PublicIP that it describes.

use std::collections::BTreeSet;

use lodestone_api::{Association, PublicIP, PublicIPPhase, PublicIPSpec, PublicIPStatus};
use lodestone_proto::blocks;

use crate::write::Record;

pub fn record(event: &'static str, spec: &PublicIPSpec) -> Record {
    let claim = spec.claim_ref.clone().unwrap_or_default();
    Record {
        event,
        address: spec.address.clone(),
        class: spec.class_name.clone(),
        namespace: claim.namespace,
        claim: claim.name,
        claim_uid: claim.uid.unwrap_or_default(),
        ..Record::default()
    }
}

/// The records for replacing the PublicIP's status with `new`.
pub fn changes(public_ip: &PublicIP, new: &PublicIPStatus) -> Vec<Record> {
    let old = &public_ip.status.clone().unwrap_or_default();
    let base = |event| record(event, &public_ip.spec);
    let mut records = Vec::new();
    for (has, lacks, [of_workload, of_ports]) in
        [(old, new, ["detach", "revoke"]), (new, old, ["attach", "grant"])]
    {
        let workloads = has.associated_to.iter().filter(|one| !lacks.associated_to.contains(one));
        records.extend(workloads.map(|Association { kind, name, .. }| Record {
            workload: Some(format!("{kind}/{name}")),
            ..base(of_workload)
        }));
        records.extend(grants(has).difference(&grants(lacks)).map(|(node, block)| Record {
            node: Some(node.to_string()),
            ports: Some(format!("{}-{}", block * blocks::SIZE, (block + 1) * blocks::SIZE - 1)),
            ..base(of_ports)
        }));
    }
    if old.phase == PublicIPPhase::Released && new.phase == PublicIPPhase::Available {
        records.push(base("reclaim"));
    }
    records
}

fn grants(status: &PublicIPStatus) -> BTreeSet<(&String, u32)> {
    let granted = status.port_blocks.iter().flat_map(|blocks| &blocks.granted);
    granted.flat_map(|grant| grant.blocks.iter().map(|block| (&grant.node, *block))).collect()
}
