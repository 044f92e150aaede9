//! `flows`: an address's current translations, from every agent.

use anyhow::Result;
use lodestone_api::TargetKind;
use lodestone_inspect::Flow;
use serde::Serialize;

use crate::cluster::Cluster;
use crate::output::{Output, table};
use crate::subject::AddressOrClaim;
use crate::{agents, workload};

#[derive(clap::Args)]
pub struct Flows {
    #[arg(value_name = "ADDRESS|CLAIM")]
    subject: AddressOrClaim,
    /// Only those of this public port
    #[arg(long)]
    port: Option<u16>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct NodeFlow {
    node: String,
    #[serde(flatten)]
    flow: Flow,
}

impl Flows {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let (_, claim) = self.subject.claim(cluster).await?;
        if let Some(pod) = workload::attached(&claim).iter().find(|one| one.kind == TargetKind::Pod)
        {
            eprintln!("All its ports are those of {pod}, so no flow is recorded.");
        }
        let addresses = if let AddressOrClaim::Address(ip) = self.subject {
            vec![ip]
        } else {
            claim.addresses()
        };
        let (agents, mut items) = (agents::pods(cluster, "agent").await?, Vec::new());
        for ip in addresses {
            let port = self.port.map(|port| format!("--port={port}"));
            let topic = |_: &str| {
                ["flows".into(), ip.to_string()].into_iter().chain(port.clone()).collect()
            };
            for (node, flows) in
                agents::answers::<Vec<Flow>>(agents::inspect(cluster, &agents, topic).await)?
            {
                items.extend(flows.into_iter().map(|flow| NodeFlow { node: node.clone(), flow }));
            }
        }
        items.sort_by_key(|NodeFlow { flow, .. }| (flow.public, flow.remote));
        self.output.print(&serde_json::json!({"items": items}), || {
            let rows = items.iter().map(|NodeFlow { node, flow }| {
                let direction = if flow.outbound { "out" } else { "in" };
                let [public, remote, private] =
                    [flow.public, flow.remote, flow.private].map(|end| end.to_string());
                let (pod, idle) =
                    (flow.pod.clone().unwrap_or_default(), format!("{}s", flow.idle_seconds));
                vec![
                    flow.protocol.clone(),
                    direction.into(),
                    public,
                    remote,
                    private,
                    pod,
                    flow.state.clone(),
                    idle,
                    node.clone(),
                ]
            });
            let header =
                ["PROTOCOL", "WAY", "PUBLIC", "REMOTE", "PRIVATE", "POD", "STATE", "IDLE", "NODE"];
            table(&header[..8 + usize::from(self.output.is_wide())], rows)
        })
    }
}
