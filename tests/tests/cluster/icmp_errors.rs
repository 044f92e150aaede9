//! ICMP errors from routers on the path. They reach the attracting node, while the pod is on
//! another.

use std::net::{IpAddr, SocketAddr};

use anyhow::ensure;
use lodestone_tests::manifest::TCP_ECHO;
use lodestone_tests::{Class, Family, Host, Netns, Probe, Scenario, Server, Workloads, eventually};
use xtask::process::Run;

const HOLDER: Host = Host::Node(1);
const PODS: Host = Host::Node(2);

#[tokio::test]
async fn pods_learn_of_a_narrow_link_and_traceroute_finds_its_way() {
    let scenario = Scenario::shared().await;
    let class = Class::on(&scenario, &[HOLDER]).await;
    let Workloads { web, one_to_one, egress, server } =
        &Workloads::on(PODS, &scenario, &class).await;

    let remote = Server::outside();
    for family in Family::BOTH {
        let far = remote.at(family);
        // Only the outbound route is narrow, so the far end still advertises a full-size MSS.
        Netns::from(Host::Router).ip(&format!("route replace {} dev eth1 mtu lock 1280", far.ip()));
        let client = Probe::from(Host::Client).bound_to(SocketAddr::new(far.ip(), 0));
        for (one, is_called) in [(web, true), (one_to_one, true), (egress, false)] {
            let mut connection = if is_called {
                client.connect(one.addresses[family as usize], TCP_ECHO).await.unwrap()
            } else {
                Probe::from(&one.pod).connect_to_server(far).await.unwrap().0
            };
            connection.echo(1_000_000).await.unwrap();
            let mut ip = Netns::from(&one.pod).command("ip");
            let route = ip.args(["route", "get", &far.ip().to_string()]).read().unwrap();
            assert!(route.contains("mtu 1280"), "{}: {route}", one.pod.name);
        }

        let outside = server.at(family).ip();
        for one in [one_to_one, egress] {
            until_traced((&one.pod).into(), outside, Host::Router.address(family)).await;
        }
        let public = one_to_one.addresses[family as usize];
        until_traced(Host::Client.into(), public, public).await;
    }
}

/// Waits for a traceroute in which every hop answers, `through` appears, and `target` is last.
async fn until_traced(from: Netns, target: IpAddr, through: IpAddr) {
    // Routers limit the rate of their errors, so a run may miss one.
    eventually(&format!("{from} has traced {target}"), async || {
        let mut traceroute = from.command("busybox");
        traceroute.args(["traceroute", "-n", "-q1", "-w1", "-m6", &target.to_string()]);
        let printed = tokio::task::spawn_blocking(move || traceroute.read()).await??;
        let rows = printed.lines().skip(1).filter_map(|row| row.split_whitespace().nth(1));
        let hops = rows.map(str::parse).collect::<Result<Vec<IpAddr>, _>>().unwrap_or_default();
        ensure!(
            hops.len() > 1 && hops.contains(&through) && hops.last() == Some(&target),
            "{printed}"
        );
        Ok(())
    })
    .await;
}
