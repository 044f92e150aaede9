//! Public addresses, reached from inside the cluster. `cargo xtask test` runs this for each CNI.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use lodestone_tests::manifest::{HTTP, TCP_ECHO, TOOLBOX_HTTP, UDP_ECHO, toolbox};
use lodestone_tests::{Class, Host, Probe, RunningPod, Scenario, Workloads};

const HOLDER: Host = Host::Node(1);
const PODS: Host = Host::Node(2);

#[tokio::test]
async fn pods_and_nodes_reach_every_kind_of_address_from_inside() {
    let scenario = Scenario::shared().await;
    reach_from_inside(&scenario).await;
}

/// Connects from the attracting node, the pods' node, a third node, a pod on each, and the serving
/// pods themselves.
pub async fn reach_from_inside(scenario: &Scenario) {
    let class = Class::on(scenario, &[HOLDER]).await;
    let namespace = scenario.another_namespace("inside").await;
    for node in scenario.nodes() {
        namespace.create(toolbox(&node.to_string()).on(node)).await;
    }
    let Workloads { web, one_to_one, egress, .. } = &Workloads::on(PODS, &namespace, &class).await;
    let mut callers = Vec::new();
    for node in scenario.nodes() {
        let pod = namespace.until_running(&node.to_string()).await.remove(0);
        callers.extend([
            (node.to_string(), node.into(), None),
            (pod.name.clone(), (&pod).into(), None),
        ]);
    }
    callers.push((web.pod.name.clone(), Probe::from(&web.pod), None));
    for one in [one_to_one, egress] {
        callers.push((one.pod.name.clone(), Probe::from(&one.pod), Some(&one.addresses)));
    }

    let mut calls = Vec::new();
    for (name, probe, identity) in &callers {
        for (called, port) in [(web, HTTP), (one_to_one, TOOLBOX_HTTP)] {
            calls.extend(called.addresses.iter().enumerate().map(|(index, &address)| async move {
                let source = identity.map(|addresses| addresses[index]);
                let outcome = reaches(*probe, (address, port).into(), &called.pod, source).await;
                outcome.err().map(|error| format!("{name} to {}: {error:#}", called.pod.name))
            }));
        }
    }
    let failures: Vec<_> = futures::future::join_all(calls).await.into_iter().flatten().collect();
    assert!(failures.is_empty(), "{failures:#?}");
}

async fn reaches(
    caller: Probe,
    public: SocketAddr,
    pod: &RunningPod,
    identity: Option<IpAddr>,
) -> Result<()> {
    let page = caller.page(public.ip(), public.port()).await?;
    ensure!(page.pod == pod.name, "{} answered", page.pod);
    ensure!(identity.is_none_or(|source| source == page.client), "it saw {}", page.client);
    caller.echo_udp(public.ip(), UDP_ECHO, 1200).await?;
    caller.connect(public.ip(), TCP_ECHO).await?.echo(100_000).await
}
