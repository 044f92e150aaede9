//! What `doctor` says of classes, peers and addresses, from their status.

use kube::ResourceExt;
use lodestone_api::condition::{READY, find, is_true};
use lodestone_api::{PublicIPPeer, PublicIPPhase, Reason};

use super::survey::Survey;
use crate::findings::{CheckState, Findings};

pub fn check(survey: &Survey, peers: &[PublicIPPeer], findings: &mut Findings) {
    if survey.classes.is_empty() {
        findings.add("classes", CheckState::Broken, "There is none. Set the chart's addresses.");
    }
    for class in &survey.classes {
        let check = format!("class {}", class.name_any());
        match class.condition(READY) {
            Some(ready) if ready.reason == Reason::Paused => {
                findings.add(check, CheckState::Warning, &ready.message)
            }
            Some(ready) => findings.add(
                check,
                if is_true(ready) { CheckState::Ok } else { CheckState::Broken },
                &ready.message,
            ),
            None => {
                findings.add(check, CheckState::Unknown, "The controller has not looked at it yet.")
            }
        }
    }
    for peer in peers {
        let conditions = peer.status.iter().flat_map(|status| &status.conditions);
        if let Some(ready) = find(conditions, READY, peer.metadata.generation) {
            findings.add(
                format!("peer {}", peer.name_any()),
                if is_true(ready) { CheckState::Ok } else { CheckState::Broken },
                &ready.message,
            );
        }
    }
    for public_ip in survey
        .addresses
        .iter()
        .filter(|one| matches!(one.phase(), PublicIPPhase::Conflict | PublicIPPhase::Lost))
    {
        let why = public_ip.status.as_ref().and_then(|status| status.message.clone());
        findings.add(&public_ip.spec.address, CheckState::Broken, why.unwrap_or_default());
    }
}
