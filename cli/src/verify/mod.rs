//! `verify`: tests Lodestone on a cluster and its CNI, with this machine as the outside world.

mod checks;
mod failure;
mod fixture;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::ResourceExt;
use lodestone_api::{Family, PublicIP, PublicIPClaim};
use serde_json::json;

use self::checks::{check_identity, check_policy, connect};
use self::failure::{FailedCheck, fault_report};
use self::fixture::{NAME, PORT, clean_up, create, start_workload};
use crate::agents::{self, is_ready, node_of};
use crate::cluster::{Cluster, describe, list};
use crate::findings::{CheckState, Findings};
use crate::output::Output;
use crate::{claims, faults};

/// How long connections are retried before a check fails.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Verify {
    /// The class to take the spare address from; without it, the default
    #[arg(long)]
    class: Option<String>,
    /// ipv4 or ipv6
    #[arg(long, default_value = "ipv4", value_parser = claims::family)]
    family: Family,
    /// The node for the pods; without it, the first with an agent
    #[arg(long)]
    node: Option<String>,
    /// The port on this machine that a pod calls; without it, any
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    #[command(flatten)]
    output: Output,
}

impl Verify {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        anyhow::ensure!(self.family != Family::Dual, "verify one family at a time");
        let agents = agents::pods(cluster, "agent").await?;
        let is_chosen = |pod: &&Pod| {
            is_ready(pod) && self.node.as_ref().is_none_or(|node| node == node_of(pod))
        };
        let agent = agents
            .iter()
            .find(is_chosen)
            .context("no such node has a ready agent. See: kubectl publicip doctor")?;
        let existing = list(&cluster.all::<PublicIP>()).await?;
        let namespace =
            serde_json::from_value(json!({"metadata": {"generateName": "lodestone-verify-"}}))?;
        let namespace = cluster.all::<Namespace>().create(&Default::default(), &namespace).await?;
        let (cluster, mut findings) = (cluster.within(&namespace.name_any()), Findings::default());

        let outcome = tokio::select! {
            outcome = self.run_checks(&cluster, agent, &mut findings) => outcome,
            _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
        };
        if let Err(error) = outcome {
            let error = describe(&error);
            let mut fault_report = fault_report(&cluster).await;
            // If the workload never started, the claim is unready as a result, not as a cause.
            fault_report.claim.take_if(|claim| faults::of_claim(claim).is_none());
            let cause = fault_report.cause(node_of(agent)).filter(|cause| !error.contains(cause));
            let detail = cause.map_or(error.clone(), |cause| format!("{error}. {cause}"));
            findings.add("set-up", CheckState::Broken, detail);
        }
        let cleaned = clean_up(&cluster, &existing).await;
        let left = |error| {
            format!("Delete namespace {} and its PublicIP: {}", cluster.namespace, describe(&error))
        };
        findings.add_outcome(
            "clean-up",
            cleaned.map(|()| "The address is free again.".into()).map_err(left),
        );
        findings.report(self.output)
    }

    async fn run_checks(
        &self,
        cluster: &Cluster,
        agent: &Pod,
        findings: &mut Findings,
    ) -> Result<()> {
        let spec = json!({"className": self.class, "family": self.family, "sharing": "Shared"});
        create::<PublicIPClaim>(cluster, NAME, json!({}), spec).await?;
        let address = *claims::until_bound(cluster, NAME)
            .await?
            .addresses()
            .first()
            .context("it has no address")?;
        let pods = start_workload(cluster, agent, self.family).await?;
        let (public, brief) =
            (SocketAddr::new(address, PORT), Cluster { timeout: PATIENCE, ..cluster.clone() });

        let broken = async |failure: FailedCheck| {
            (CheckState::Broken, failure.explained(cluster, node_of(agent)).await)
        };

        let answered = async || Ok(connect(public).await.map_err(|error| format!("{error:#}")));
        let Ok((own, seen)) = brief.until("the address answers", answered).await else {
            let symptom = format!("{public} does not answer this machine.");
            let guess = "Check the route to it from here, and run kubectl publicip doctor.";
            let (state, detail) = broken(FailedCheck { symptom, guess }).await;
            findings.add("ingress", state, detail);
            return Ok(());
        };
        findings.add(
            "ingress",
            CheckState::Ok,
            format!("A pod on {} answers at {public}.", node_of(agent)),
        );
        let nodes = list(&cluster.all::<Node>()).await?;
        let (state, detail) = match seen {
            _ if seen == own => (CheckState::Ok, format!("The pod sees this machine's own {own}.")),
            _ if seen == address || nodes.iter().any(|node| is_of(node, seen)) => {
                let symptom = format!("The pod sees {seen}, and not {own}.");
                let guess =
                    "Run this outside the cluster, or stop the CNI masquerading what comes in.";
                broken(FailedCheck { symptom, guess }).await
            }
            _ => (
                CheckState::Warning,
                format!(
                    "The pod sees {seen}, and not {own}, as it would if this machine \
                     is behind a NAT."
                ),
            ),
        };
        findings.add("client address", state, detail);
        let (state, detail) =
            match check_identity(cluster, &pods[0], (own, self.port).into(), address).await? {
                Ok(detail) => (CheckState::Ok, detail),
                Err(failure) => broken(failure).await,
            };
        findings.add("outbound identity", state, detail);
        let (state, detail) = match check_policy(&brief, &pods, public).await? {
            Ok((state, detail)) => (state, detail.into()),
            Err(failure) => broken(failure).await,
        };
        findings.add("NetworkPolicy", state, detail);
        Ok(())
    }
}

fn is_of(node: &Node, ip: IpAddr) -> bool {
    let mut addresses = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    let mut networks = node.spec.iter().flat_map(|spec| spec.pod_cidrs.iter().flatten());
    addresses.any(|one| one.address.parse() == Ok(ip))
        || networks
            .any(|one| one.parse::<ipnet::IpNet>().is_ok_and(|network| network.contains(&ip)))
}
