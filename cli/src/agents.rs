//! Queries the agents by running `lodestone-agent inspect` in their pods, which needs `pods/exec`.

use anyhow::{Context, Result, anyhow, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{AttachParams, ListParams};
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;

use crate::cluster::{Cluster, describe, select};

pub const AGENT: &str = "/lodestone-agent";
const AT_ONCE: usize = 32;
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(20);

/// The pods of the `agent` or the `controller`, wherever Lodestone is installed.
pub async fn pods(cluster: &Cluster, component: &str) -> kube::Result<Vec<Pod>> {
    let labels =
        format!("app.kubernetes.io/name=lodestone,app.kubernetes.io/component={component}");
    let mut pods = select(&cluster.all::<Pod>(), ListParams::default().labels(&labels)).await?;
    // A tenant could give its own pods these labels, so only those in Lodestone's namespace count.
    // The namespace comes from a ClusterRoleBinding, which no tenant can write.
    let bindings = cluster.all::<k8s_openapi::api::rbac::v1::ClusterRoleBinding>();
    let subjects =
        bindings.get_opt("lodestone-controller").await?.and_then(|binding| binding.subjects);
    let namespace = subjects.into_iter().flatten().find_map(|subject| subject.namespace);
    pods.retain(|pod| pod.namespace() == namespace && pod.metadata.deletion_timestamp.is_none());
    Ok(pods)
}

pub fn node_of(pod: &Pod) -> &str {
    pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref()).unwrap_or_default()
}

/// The command that shows why a pod is not ready.
pub fn describe_pod(pod: &Pod) -> String {
    format!("kubectl describe pod -n {} {}", pod.namespace().unwrap_or_default(), pod.name_any())
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// Returns each agent's answer with its node. `topic` gives the arguments of `inspect` for a node.
pub async fn inspect<T: DeserializeOwned>(
    cluster: &Cluster,
    agents: &[Pod],
    topic: impl Fn(&str) -> Vec<String>,
) -> Vec<(String, Result<T>)> {
    let ask = async |pod: &Pod| {
        let command = [vec![AGENT.into(), "inspect".into()], topic(node_of(pod))].concat();
        let answer = run(cluster, pod, command).await;
        (node_of(pod).into(), answer.and_then(|json| Ok(serde_json::from_str(&json)?)))
    };
    stream::iter(agents).map(ask).buffered(AT_ONCE).collect().await
}

/// Keeps the successful answers, and warns about the other nodes. Fails if no node answered.
pub fn answers<T>(all: Vec<(String, Result<T>)>) -> Result<Vec<(String, T)>> {
    let (mut answers, mut failure) =
        (Vec::new(), anyhow!("no agent runs. See: kubectl publicip doctor"));
    for (node, answer) in all {
        match answer {
            Ok(answer) => answers.push((node, answer)),
            Err(error) => {
                eprintln!("warning: node {node} is left out: {}", describe(&error));
                failure = error.context("no agent answers");
            }
        }
    }
    if answers.is_empty() { Err(failure) } else { Ok(answers) }
}

/// Runs a command in a pod, and returns its output.
pub async fn run(cluster: &Cluster, pod: &Pod, command: Vec<String>) -> Result<String> {
    let api = cluster.within(&pod.namespace().unwrap_or_default()).api::<Pod>();
    let exchange = async {
        let mut process = api
            .exec(
                &pod.name_any(),
                command,
                &AttachParams::default().stderr(false).max_stdout_buf_size(1 << 16),
            )
            .await?;
        let (mut output, status) = (String::new(), process.take_status().context("no status")?);
        process.stdout().context("no output")?.read_to_string(&mut output).await?;
        let status = status.await.context("the connection broke")?;
        ensure!(
            status.status.as_deref() == Some("Success"),
            "{} {}",
            status.message.unwrap_or_default(),
            output.trim()
        );
        Ok(output)
    };
    tokio::time::timeout(PATIENCE, exchange).await.context("its kubelet does not answer")?
}
