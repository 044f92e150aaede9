//! A failed check of `verify`, explained by the cluster's own reports where it has any.

use super::fixture::NAME;
use crate::cluster::{Cluster, list};
use crate::faults::FaultReport;

pub struct FailedCheck {
    pub symptom: String,
    /// What to try if neither the claim nor a node knows the cause.
    pub guess: &'static str,
}

impl FailedCheck {
    fn message(self, cause: Option<String>) -> String {
        format!("{} {}", self.symptom, cause.as_deref().unwrap_or(self.guess))
    }

    pub async fn explained(self, cluster: &Cluster, pods_node: &str) -> String {
        self.message(
            FaultReport::after_failure(async || fault_report(cluster).await).await.cause(pods_node),
        )
    }
}

/// Reads the claim and the nodes. What cannot be read is left out, so that the failure itself is
/// still reported.
pub async fn fault_report(cluster: &Cluster) -> FaultReport {
    FaultReport {
        claim: cluster.api().get(NAME).await.ok(),
        nodes: list(&cluster.all()).await.unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_cause_takes_the_place_of_the_guess() {
        let failure = || FailedCheck { symptom: "No answer.".into(), guess: "Open the firewall." };
        assert_eq!(
            failure().message(Some("A proxy took it.".into())),
            "No answer. A proxy took it."
        );
        assert_eq!(failure().message(None), "No answer. Open the firewall.");
    }
}
