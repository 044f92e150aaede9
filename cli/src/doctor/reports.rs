//! What `doctor` repeats of the agents' own reports.

use kube::ResourceExt;
use lodestone_api::{PublicIPClaim, PublicIPNode};

use crate::faults;
use crate::findings::{CheckState, Findings};

/// The list of claims is capped, because one fault of a node can make thousands of them unready.
const MOST_CLAIMS_SHOWN: usize = 10;

pub fn check<'a>(
    claims: &[PublicIPClaim],
    nodes: impl IntoIterator<Item = &'a PublicIPNode>,
    findings: &mut Findings,
) {
    let mut unready = claims.iter().filter_map(|claim| Some((claim, faults::of_claim(claim)?)));
    for (claim, problem) in unready.by_ref().take(MOST_CLAIMS_SHOWN) {
        let check = format!("claim {}/{}", claim.namespace().unwrap_or_default(), claim.name_any());
        findings.add(check, CheckState::Broken, problem);
    }
    if let more @ 1.. = unready.count() {
        let detail = format!("{more} more have a node's problem. See: kubectl get pipc -A");
        findings.add("claims", CheckState::Broken, detail);
    }
    for node in nodes {
        if let Some(faults) = faults::of_node(node) {
            findings.add(format!("{} datapath", node.name_any()), CheckState::Broken, faults);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::faults::tests::{claim, node};

    #[test]
    fn it_fails_with_nodes_faults_and_with_the_claims_that_they_make_unready() {
        let mut claims = vec![claim("idle", "Unattached", Some("Nothing names it."))];
        claims.extend((0..12).map(|n| claim(&format!("c{n}"), "NodeProblem", Some("Its cause."))));
        let nodes = [node("node1", "", None), node("node2", "", Some("Its fault."))];
        let mut findings = Findings::default();
        check(&claims, &nodes, &mut findings);
        let broken = findings.items.iter().filter(|finding| finding.state == CheckState::Broken);
        let lines: Vec<_> = broken.map(|one| format!("{}: {}", one.check, one.detail)).collect();
        assert_eq!((lines.len(), &*lines[0]), (12, "claim shop/c0: Its cause."));
        assert!(lines[10].starts_with("claims: 2 more"));
        assert_eq!(lines[11], "node2 datapath: Its fault.");
    }
}
