//! Each thing that a node watches is broken in turn, and the claim and the plugin name the cause.

use aya::programs::TcAttachType;
use futures::future::join_all;
use lodestone_api::PublicIPClaim;
use lodestone_api::condition::READY;
use lodestone_tests::manifest::{identity, toolbox};
use lodestone_tests::{
    Attached, Class, Exclusive, Family, ForeignProgram, Host, Netns, Probe, Scenario, Server,
    eventually,
};
use xtask::lab::on_disk;
use xtask::process::Run;

use crate::diagnosis::until_blamed;
use crate::leaks::drops;

/// Each of these nodes is broken in a different way, all at the same time.
const FIREWALLED: Host = Host::Node(1);
const UNHOOKED: Host = Host::Node(2);
const CONTESTED: Host = Host::Node(3);

#[tokio::test]
async fn a_claim_is_not_ready_while_its_node_sees_that_it_could_leak() {
    let scenario = Scenario::exclusive().await;
    let identity_on = async |node: Host| {
        let name = node.to_string();
        scenario.create(Class::on(&scenario, &[node]).await.claim(&name)).await;
        scenario.create(identity(&name)).await;
        scenario.create(toolbox(&name).on(node)).await;
        (Attached::until_ready(&scenario, &name).await, Server::outside())
    };
    let all = join_all([FIREWALLED, UNHOOKED, CONTESTED].map(identity_on)).await;
    let captures = Vec::from_iter(all.iter().map(|(_, server)| server.capture()));

    tokio::join!(
        async {
            the_rules_are_removed(&scenario, &all[0].0, &all[0].1).await;
            a_proxy_takes_the_packets(&scenario, &all[0].0, &all[0].1).await;
        },
        the_runtime_skips_the_hook(&scenario, &all[1].0, &all[1].1),
        another_program_insists_on_being_first(&scenario),
    );
    for ((nat, server), capture) in all.iter().zip(captures) {
        scenario.until_ready(&nat.pod.node.to_string()).await;
        Probe::from(&nat.pod).leaves_as(&nat.addresses, server).await.unwrap();
        assert_eq!(capture.sources(), nat.addresses);
    }
}

/// Waits until the claim that is named after `node` is not Ready because of `cause`.
async fn until_it_says(scenario: &Scenario, node: Host, cause: &str) {
    let says = |claim: &PublicIPClaim| {
        claim
            .condition(READY)
            .is_some_and(|ready| ready.status == "False" && ready.message.contains(cause))
    };
    scenario.until(&node.to_string(), &format!("is not Ready, as {cause}"), says).await;
}

async fn the_rules_are_removed(scenario: &Scenario, nat: &Attached, server: &Server) {
    let (pod, outside) = (Probe::from(&nat.pod), server.at(Family::V4));
    // Retry, because the agent may restore the table before the packet is sent.
    eventually("a masqueraded packet is dropped", async || {
        let before = drops(FIREWALLED, "masqueraded").await;
        FIREWALLED.nft("delete table inet lodestone")?;
        pod.udp(outside.ip(), outside.port())?.send(&[]).await?;
        anyhow::ensure!(drops(FIREWALLED, "masqueraded").await > before, "none was");
        Ok(())
    })
    .await;
    until_it_says(scenario, FIREWALLED, "removed or changed the nftables table").await;
    pod.leaves_as(&nat.addresses, server).await.unwrap();
}

/// Diverts packets as Cilium's proxy does, with a mark and a route that makes them local.
async fn a_proxy_takes_the_packets(scenario: &Scenario, nat: &Attached, server: &Server) {
    let (node, outside) = (Netns::from(FIREWALLED), server.at(Family::V4));
    let _route = node.change("route add local default dev lo table 77", "route flush table 77");
    let _rule = node.change("rule add fwmark 77 table 77", "rule delete fwmark 77");
    let mark = format!("ip daddr {} meta mark set 77", outside.ip());
    let chain = format!("chain take {{ type filter hook prerouting priority mangle; {mark}; }}");
    let _table = node.add_table("inet proxy", &chain);
    let before = drops(FIREWALLED, "proxied").await;
    eventually("the drops are counted", async || {
        Probe::from(&nat.pod).udp(outside.ip(), outside.port())?.send(&[]).await?;
        anyhow::ensure!(drops(FIREWALLED, "proxied").await > before, "none was");
        let claim: PublicIPClaim = scenario.get(&FIREWALLED.to_string()).await;
        let message = &claim.condition(READY).unwrap().message;
        anyhow::ensure!(message.contains("taken by a proxy"), "{message}");
        Ok(())
    })
    .await;
}

/// Hides the NRI hook from the runtime. The agent then falls back to chaining a CNI plugin.
async fn the_runtime_skips_the_hook(scenario: &Exclusive, nat: &Attached, server: &Server) {
    let as_the_runtime = async |line: &'static str| {
        scenario
            .disturb(move |lab| lab.in_runtime_mounts(UNHOOKED).args(line.split(' ')).read())
            .await
    };
    let start = async |name: &str| {
        scenario
            .create(toolbox(name).on(UNHOOKED).pods_labelled("app", &UNHOOKED.to_string()).pod())
            .await;
        Probe::from(&scenario.until_pod(name).await)
            .leaves_as(&nat.addresses, server)
            .await
            .unwrap();
    };
    as_the_runtime("mount -n -t tmpfs hidden /etc/nri").await;
    start("unheld").await;
    let cause = "a pod started without Lodestone's hook";
    until_it_says(scenario, UNHOOKED, cause).await;
    until_blamed(scenario, &format!("explain {UNHOOKED}"), "datapath", cause).await;
    let report = scenario.publicip("doctor").await;
    assert!(
        report.status == Some(1) && report.stdout.contains("without Lodestone's"),
        "{report:?}"
    );

    let copy = on_disk(UNHOOKED, "/etc/cni/net.d/10-lab-lodestone.conflist");
    assert!(copy.exists());
    start("chained").await;
    scenario.until_ready(&UNHOOKED.to_string()).await;
    as_the_runtime("umount -n /etc/nri").await;
}

async fn another_program_insists_on_being_first(scenario: &Scenario) {
    let go_first =
        || CONTESTED.within(|| ForeignProgram::tc_first("eth0", TcAttachType::Egress)).unwrap();
    let _once = go_first();
    until_it_says(scenario, CONTESTED, "Ours is first again").await;
    let _again = go_first();
    until_it_says(scenario, CONTESTED, "Have that program attach last").await;
}
