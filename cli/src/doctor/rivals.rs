//! What `doctor` says of other hosts that answer ARP or NDP for Lodestone's addresses.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use lodestone_inspect::Wire;

use super::survey::{MOST_ADDRESSES_ASKED_FOR, Survey};
use crate::findings::{CheckState, Findings};
use crate::output::join;

pub fn check(survey: &Survey, wires: &BTreeMap<String, Result<Wire>>, findings: &mut Findings) {
    let (addresses, mut is_clean) = (survey.own_addresses(), true);
    let asked = &addresses[..addresses.len().min(MOST_ADDRESSES_ASKED_FOR)];
    for public_ip in asked {
        let Ok(ip) = public_ip.spec.address.parse() else { continue };
        let holder = public_ip.holder();
        let is_the_holders = |mac: &&String| {
            holder.is_some_and(|node| {
                survey.uplinks(node).any(|link| link.mac.eq_ignore_ascii_case(mac))
            })
        };
        let answers = wires.values().flatten().filter_map(|wire| wire.answers.get(&ip)).flatten();
        let rivals: BTreeSet<_> =
            answers.filter(|mac| !is_the_holders(mac)).map(|mac| owner_of(survey, mac)).collect();
        if !rivals.is_empty() {
            is_clean = false;
            let detail = format!(
                "{} answers for {ip} too. Stop it, or take the address out of its pool.",
                join(rivals)
            );
            findings.add("rival announcer", CheckState::Broken, detail);
        }
    }
    if is_clean && !asked.is_empty() && wires.values().any(Result::is_ok) {
        findings.add(
            "rival announcer",
            CheckState::Ok,
            format!(
                "None answers for the {} of {} addresses that were asked for.",
                asked.len(),
                addresses.len()
            ),
        );
    }
}

fn owner_of(survey: &Survey, mac: &str) -> String {
    let node = survey
        .facts
        .iter()
        .find(|(_, facts)| facts.spec.links.iter().any(|link| link.mac.eq_ignore_ascii_case(mac)));
    node.map_or(mac.into(), |(node, _)| format!("{mac} (something on {node})"))
}
