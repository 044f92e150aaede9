//! A class with `fastPath`: offloaded flows skip the stack, yet policy and conntrack keep working.

use std::time::Duration;

use anyhow::{Result, ensure};
use lodestone_api::EgressIdentity;
use lodestone_ebpf::OffloadedFlow;
use lodestone_tests::manifest::{TCP_ECHO, UDP_ECHO};
use lodestone_tests::{
    Class, Connection, Family, Host, Netns, Probe, Scenario, TemporaryChange, Workloads, eventually,
};
use serde_json::{Value, json};
use tokio::net::UdpSocket;
use xtask::process::Run;

use crate::outbound::answered;

const HOLDER: Host = Host::Node(1);
const PODS: Host = Host::Node(2);
const EXCHANGES: u64 = 100;

#[tokio::test]
async fn flows_skip_the_stack_and_stay_policed_and_tracked() {
    let scenario = Scenario::shared().await;
    let class = Class::on(&scenario, &[HOLDER]).await;
    class.edit(json!({"fastPath": true})).await;
    let workloads = Workloads::on(PODS, &scenario, &class).await;
    let (_firewall, client) = (firewall(&workloads, "stack", COUNTING), Probe::from(Host::Client));
    let (sockets, mut connections) = open_flows(&workloads).await.unwrap();

    for socket in &sockets {
        until_skips(async || client.ask(socket, b"anyone?").await.map(drop)).await;
    }
    for connection in &mut connections {
        until_skips(async || connection.echo(100).await).await;
        // This moves the sequence numbers far beyond the window that conntrack last saw.
        connection.echo(1 << 21).await.unwrap();
    }
    workloads.serves().await.unwrap();

    for end in ["saddr", "daddr"] {
        let deny =
            format!("ip {end} @pods meta l4proto udp drop\nip6 {end} @pods6 meta l4proto udp drop");
        let policy = firewall(&workloads, "policy", &deny);
        // A fixed sleep is right here, because this time limit is the promise under test.
        tokio::time::sleep(Duration::from_nanos(OffloadedFlow::VALID_NANOSECONDS * 11 / 10)).await;
        assert_eq!(answered(&sockets, client.impatient()).await, 0, "{end}");
        drop(policy);
        assert_eq!(answered(&sockets, client).await, sockets.len(), "{end}");
    }

    for connection in &mut connections {
        connection.echo(1 << 16).await.unwrap();
    }
    eventually("conntrack will remember the idle connections for long", async || {
        let timeouts = tracked(&workloads)?;
        let are_long = timeouts.iter().all(|seconds| *seconds > 3600);
        ensure!(are_long && timeouts.len() == connections.len(), "{timeouts:?}");
        Ok(())
    })
    .await;
    for (number, mut connection) in connections.into_iter().enumerate() {
        until_skips(async || connection.echo(5000).await).await;
        if number % 3 == 0 {
            connection.reset();
        }
    }
    eventually("conntrack has let go of the closed connections", async || {
        let timeouts = tracked(&workloads)?;
        ensure!(timeouts.iter().all(|seconds| *seconds <= 120), "{timeouts:?}");
        Ok(())
    })
    .await;
    assert_eq!(counted("invalid"), 0);

    // An offloaded flow also skips the masquerade, which a pod needs once its identity is gone.
    let (caller, outside) = (Probe::from(&workloads.egress.pod), workloads.server.at(Family::V4));
    let (socket, capture) =
        (caller.udp(outside.ip(), outside.port()).unwrap(), workloads.server.capture());
    until_skips(async || caller.seen_over_udp(&socket).await.map(drop)).await;
    scenario.start_deleting::<EgressIdentity>("egress").await;
    eventually("the pod leaves as its node", async || {
        let seen = caller.seen_over_udp(&socket).await?.ip();
        ensure!(seen == PODS.address(Family::V4), "it leaves as {seen}");
        Ok(())
    })
    .await;
    assert!(!capture.sources().contains(&workloads.egress.pod.address(Family::V4)));
}

/// Opens UDP and TCP flows in each family: to the Service, to and from the whole address, and from
/// the identity.
async fn open_flows(workloads: &Workloads) -> Result<(Vec<UdpSocket>, Vec<Connection>)> {
    let (mut sockets, mut connections) = (Vec::new(), Vec::new());
    for family in Family::BOTH {
        for called in [&workloads.web, &workloads.one_to_one] {
            let (client, address) = (Probe::from(Host::Client), called.addresses[family as usize]);
            sockets.push(client.udp(address, UDP_ECHO)?);
            connections.push(client.connect(address, TCP_ECHO).await?);
        }
        for caller in [&workloads.one_to_one, &workloads.egress] {
            let (caller, server) = (Probe::from(&caller.pod), workloads.server.at(family));
            sockets.push(caller.udp(server.ip(), server.port())?);
            connections.push(caller.connect_to_server(server).await?.0);
        }
    }
    Ok((sockets, connections))
}

const COUNTING: &str = "
    ip saddr @pods jump count
    ip daddr @pods jump count
    ip6 saddr @pods6 jump count
    ip6 daddr @pods6 jump count";

/// Adds rules to the forward hook of the pods' node, where a CNI enforces its policies.
fn firewall(workloads: &Workloads, name: &str, rules: &str) -> TemporaryChange {
    let pods = [&workloads.web, &workloads.one_to_one, &workloads.egress];
    let [v4, v6] =
        Family::BOTH.map(|family| pods.map(|one| one.pod.address(family).to_string()).join(","));
    let table = format!(
        "set pods {{ type ipv4_addr; elements = {{ {v4} }}; }}
        set pods6 {{ type ipv6_addr; elements = {{ {v6} }}; }}
        chain count {{
            counter comment \"seen\"
            ct state invalid counter comment \"invalid\"
        }}
        chain rules {{ type filter hook forward priority filter - 5
            {rules}
        }}"
    );
    Netns::from(PODS).add_table(&format!("inet fast_path_{name}"), &table)
}

fn counted(comment: &str) -> u64 {
    let listed =
        PODS.command("nft").args(["--json", "list chain inet fast_path_stack count"]).read();
    let listed: Value = serde_json::from_str(&listed.unwrap()).unwrap();
    let mut rules = listed["nftables"].as_array().unwrap().iter().map(|item| &item["rule"]);
    let steps = rules.find(|rule| rule["comment"] == comment).unwrap()["expr"].as_array().unwrap();
    steps.last().unwrap()["counter"]["packets"].as_u64().unwrap()
}

async fn until_skips(mut exchange: impl AsyncFnMut() -> Result<()>) {
    eventually("most of the flow's packets skip the stack", async || {
        let before = counted("seen");
        for _ in 0..EXCHANGES {
            exchange().await.unwrap();
        }
        let seen = counted("seen") - before;
        ensure!(seen < EXCHANGES / 4, "it saw {seen}");
        Ok(())
    })
    .await;
}

/// Returns the seconds left in conntrack for each established connection between a pod and the
/// client.
fn tracked(workloads: &Workloads) -> Result<Vec<u32>> {
    let filter = ["--dump", "--proto=tcp", "--state=ESTABLISHED"];
    let entries = PODS.command("conntrack").args(filter).read()?;
    let pods = [&workloads.web, &workloads.one_to_one, &workloads.egress];
    let sources = pods.iter().flat_map(|one| &one.pod.addresses).map(|ip| format!("src={ip} "));
    let sources: Vec<_> = sources.collect();
    let is_ours = |entry: &&str| {
        let is_with_the_client = entry.contains("=198.51.100.") || entry.contains("=2001:db8:100:");
        is_with_the_client && sources.iter().any(|source| entry.contains(source))
    };
    let seconds = |entry: &str| Ok(entry.split_whitespace().nth(2).unwrap_or_default().parse()?);
    entries.lines().filter(is_ours).map(seconds).collect()
}
