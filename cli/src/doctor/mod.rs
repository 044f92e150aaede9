//! `doctor`: checks the controller, the admission policy, the CNI and each node.

mod cni;
mod control_plane;
mod nodes;
mod objects;
mod reports;
mod rivals;
mod survey;

use anyhow::Result;
use kube::ResourceExt;
use lodestone_api::PublicIPNode;

use self::survey::Survey;
use crate::agents;
use crate::cluster::{Cluster, list, list_cached};
use crate::findings::Findings;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    output: Output,
}

impl Doctor {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let mut findings = Findings::default();
        let apis = (
            cluster.all(),
            cluster.all::<PublicIPNode>(),
            cluster.all(),
            cluster.all(),
            cluster.all(),
            cluster.all(),
        );
        let (nodes, facts, classes, addresses, peers, claims, agents, controllers) = tokio::try_join!(
            list(&apis.0),
            list(&apis.1),
            list(&apis.2),
            list_cached(&apis.3, Default::default()),
            list(&apis.4),
            list_cached(&apis.5, Default::default()),
            agents::pods(cluster, "agent"),
            agents::pods(cluster, "controller"),
        )?;
        let facts = facts.into_iter().map(|one| (one.name_any(), one)).collect();
        let survey = Survey { nodes, facts, agents, classes, addresses };
        findings.add_outcome("controller", control_plane::controller(&controllers));
        control_plane::admission(cluster, &mut findings).await;
        let cilium = cni::cilium_config(cluster).await;
        cni::check(survey.facts.values(), cilium.as_ref(), &mut findings);
        reports::check(&claims, survey.facts.values(), &mut findings);
        objects::check(&survey, &peers, &mut findings);
        let wires = survey.ask_agents(cluster).await;
        survey.nodes.iter().for_each(|node| nodes::check(&survey, node, &wires, &mut findings));
        rivals::check(&survey, &wires, &mut findings);
        findings.report(self.output)
    }
}
