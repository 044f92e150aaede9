//! What `doctor` says of one node: its agent, kernel, uplinks and maps.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use lodestone_api::condition::{HAS_ROOM, find, is_true};
use lodestone_api::{AGENT_NOT_READY_TAINT, Hook, NodeLink};
use lodestone_inspect::Wire;

use super::survey::{Survey, segment};
use crate::agents::{describe_pod, node_of};
use crate::cluster::describe;
use crate::findings::{CheckState, Findings};

pub fn check(
    survey: &Survey,
    node: &Node,
    wires: &BTreeMap<String, Result<Wire>>,
    findings: &mut Findings,
) {
    let name = node.name_any();
    let mut add =
        |check: &str, state, detail: String| findings.add(format!("{name} {check}"), state, detail);
    let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    if taints.any(|taint| taint.key == AGENT_NOT_READY_TAINT) {
        let detail = format!(
            "It takes no new pods until its agent has connected. If this lasts, check the \
                 agent, and that the CNI's pods tolerate {AGENT_NOT_READY_TAINT}."
        );
        add("taint", CheckState::Warning, detail);
    }
    let Some(agent) = survey.agents.iter().find(|pod| node_of(pod) == name) else {
        return add(
            "agent",
            CheckState::Warning,
            "It has none, so its pods cannot be behind a public address.".into(),
        );
    };
    let release = node
        .status
        .as_ref()
        .and_then(|status| status.node_info.as_ref())
        .map_or("", |info| &info.kernel_version);
    let version: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    match version >= vec![6, 1] {
        true => add("kernel", CheckState::Ok, release.into()),
        false => add(
            "kernel",
            CheckState::Broken,
            format!("{release} is too old. Lodestone needs Linux 6.1."),
        ),
    }
    let wire = match wires.get(&name) {
        None => {
            return add(
                "agent",
                CheckState::Broken,
                format!("It is not ready. See: {}", describe_pod(agent)),
            );
        }
        Some(Err(error)) => {
            return add(
                "agent",
                CheckState::Broken,
                format!("It cannot be asked: {}", describe(error)),
            );
        }
        Some(Ok(wire)) => wire,
    };
    let Some(facts) = survey.facts.get(&name) else {
        return add("agent", CheckState::Broken, "It has not reached the controller.".into());
    };
    // A node's incarnation number is odd while the other nodes consider it lost.
    if facts.spec.life % 2 == 1 {
        add(
            "uplink",
            CheckState::Broken,
            "The other nodes have lost it. Check its cable and switch port.".into(),
        );
    }
    for link in
        facts.spec.links.iter().filter(|link| link.hook.is_some() || !link.hook_reason.is_empty())
    {
        let NodeLink { name: uplink, hook_reason: why, .. } = link;
        match link.hook {
            Some(Hook::Xdp) => add("uplink", CheckState::Ok, format!("{uplink} uses XDP.")),
            Some(Hook::Tc) => add("uplink", CheckState::Ok, format!("{uplink} uses TC: {why}")),
            None => add("uplink", CheckState::Broken, format!("{uplink} has no hook: {why}")),
        }
        let Some(&mtu) = wire.mtu.get(uplink) else { continue };
        match largest_mtu(survey, link, wires).filter(|(largest, _)| *largest > mtu) {
            Some((largest, other)) => add(
                "MTU",
                CheckState::Broken,
                format!(
                    "{uplink} has {mtu}, and {other} has {largest} on the same \
                         segment, so large packets steered here are lost. Make them \
                         equal."
                ),
            ),
            None => add("MTU", CheckState::Ok, format!("{uplink} has {mtu}.")),
        }
    }
    let conditions = facts.status.iter().flat_map(|status| &status.conditions);
    if let Some(full) = find(conditions, HAS_ROOM, None).filter(|room| !is_true(room)) {
        add("maps", CheckState::Warning, full.message.clone());
    }
}

/// Returns the largest MTU on the segment of `link`, and the node that has it.
fn largest_mtu<'a>(
    survey: &Survey,
    link: &NodeLink,
    wires: &'a BTreeMap<String, Result<Wire>>,
) -> Option<(u32, &'a String)> {
    let own = segment(link)?;
    let mtu = |(node, wire): (&'a String, &Result<Wire>)| {
        let peer = survey.uplinks(node).find(|other| segment(other) == Some(own))?;
        Some((*wire.as_ref().ok()?.mtu.get(&peer.name)?, node))
    };
    wires.iter().filter_map(mtu).max()
}
