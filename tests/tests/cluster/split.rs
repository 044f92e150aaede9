//! Nodes with separate management and public links. These run only on `--fabric split`, where the
//! default route is on the management link, whose router drops public sources, `rp_filter` is
//! strict, and node3 is off the public segment.

use lodestone_api::PublicIPPeer;
use lodestone_tests::manifest::{Manifest, TCP_ECHO, UDP_ECHO, load_balancer, toolbox};
use lodestone_tests::{
    Class, Family, Host, Netns, Probe, Scenario, TemporaryChange, Workloads, eventually,
    until_held, until_lost,
};
use serde_json::json;
use xtask::lab::Subnet;

use crate::failover::is_ready;
use crate::steps;

const ON_THE_SEGMENT: [Host; 2] = [Host::Node(1), Host::Node(2)];

async fn until_served(workloads: &Workloads) {
    eventually("every kind of address is served", async || workloads.serves().await).await;
    let client = Probe::from(Host::Client);
    for &address in workloads.web.addresses.iter().chain(&workloads.one_to_one.addresses) {
        client.connect(address, TCP_ECHO).await.unwrap().echo(200_000).await.unwrap();
        // The first full-size datagram may draw an ICMP error, and then the client fragments.
        let size = if address.is_ipv4() { 1472 } else { 1452 };
        eventually("a full-size datagram is echoed", async || {
            client.echo_udp(address, UDP_ECHO, size).await
        })
        .await;
    }
}

fn unplug(node: Host, subnet: Subnet) -> TemporaryChange {
    let port = subnet.port(node);
    let chains = format!(
        "chain from_node {{ type filter hook prerouting priority 0; iifname {port} drop; }}
         chain to_node {{ type filter hook postrouting priority 0; oifname {port} drop; }}"
    );
    Netns::from(Host::Switch).add_table("bridge unplugged", &chains)
}

async fn name_the_gateways(class: &Class) {
    let gateways = Family::BOTH.map(|family| Subnet::Public.address(Host::Router, family));
    class.edit(json!({"l2": {"gateways": gateways}})).await;
}

#[tokio::test]
async fn replies_find_the_public_router_from_on_and_off_the_segment() {
    let scenario = Scenario::shared().await;
    for (name, node) in [("near", Host::Node(2)), ("far", Host::Node(3))] {
        let namespace = scenario.another_namespace(name).await;
        let class = Class::on(&scenario, &[Host::Node(1)]).await;
        until_served(&Workloads::on(node, &namespace, &class).await).await;
    }
}

#[tokio::test]
async fn losing_the_public_link_moves_an_address_and_losing_the_management_link_does_not() {
    let scenario = Scenario::exclusive().await;
    let [first, second] = ON_THE_SEGMENT;
    let class = Class::on(&scenario, &[first]).await;
    let workloads = Workloads::on(second, &scenario, &class).await;
    // With no third node on the segment, only the gateway can witness a loss.
    name_the_gateways(&class).await;
    class.allow(&ON_THE_SEGMENT).await;
    class.until_agents_know(&ON_THE_SEGMENT).await;
    until_served(&workloads).await;
    let mut traffic = workloads.open_connections(40).await;

    let unplugged = unplug(first, Subnet::Management);
    let name = first.to_string();
    let noticed = scenario.until(&name, "is NotReady", |node| !is_ready(node));
    traffic.survive_without_loss("the management link is lost", noticed).await;
    until_held(&workloads.addresses(), &ON_THE_SEGMENT, &[first]).await;
    drop(unplugged);
    scenario.until(&name, "is Ready", is_ready).await;

    let unplugged = unplug(first, Subnet::Public);
    traffic
        .survive(
            "the public link is lost",
            until_held(&workloads.addresses(), &[second], &[second]),
        )
        .await;
    drop(unplugged);
    until_lost(0, &ON_THE_SEGMENT).await;
    until_held(&workloads.addresses(), &ON_THE_SEGMENT, &[second]).await;
}

#[tokio::test]
async fn replies_leave_by_the_link_of_the_bgp_router() {
    let scenario = Scenario::shared().await;
    let class = Class::routed(&scenario, &ON_THE_SEGMENT).await;
    let router = Subnet::Public.address(Host::Router, Family::V4);
    let spec = json!({"localASN": 64512, "peerASN": 64500, "peerAddress": router});
    let peer = scenario.unique("router");
    scenario.create(Manifest::<PublicIPPeer>::new(&peer).spec(spec)).await;
    scenario.create(class.claim("web")).await;
    scenario.create(toolbox("web").on(ON_THE_SEGMENT[1])).await;
    scenario.create(load_balancer("web").claiming("web")).await;
    let pod = scenario.until_running("web").await.remove(0);

    // This fabric's router does not speak BGP, so it is given the routes that it would learn.
    for (address, family) in scenario.until_bound("web").await.into_iter().zip(Family::BOTH) {
        let route = format!("{address} via {}", Subnet::Public.address(ON_THE_SEGMENT[0], family));
        let _route = Netns::from(Host::Router)
            .change(&format!("route add {route}"), &format!("route del {route}"));
        steps::until_served(address, &pod.name).await;
    }
    scenario.delete::<PublicIPPeer>(&peer).await;
}

/// Restores the nodes' public addresses on drop.
struct Unaddressed;

impl Unaddressed {
    fn set(verb: &str) {
        for node in ON_THE_SEGMENT {
            let commands = Family::BOTH.into_iter().zip([24, 64]).map(|(family, length)| {
                format!(
                    "address {verb} {}/{length} dev eth0\n",
                    Subnet::Public.address(node, family)
                )
            });
            Netns::from(node).ip(&commands.collect::<String>());
        }
    }
}

impl Drop for Unaddressed {
    fn drop(&mut self) {
        Self::set("add");
    }
}

#[tokio::test]
async fn a_public_link_needs_no_address_of_its_own() {
    let scenario = Scenario::exclusive().await;
    Unaddressed::set("delete");
    let _restore = Unaddressed;
    let ranges = ["203.0.113.40/30", "2001:db8:113::4:0/126"];
    let class = Class::with_ranges(&scenario, &ranges, &[Host::Node(1)]).await;
    class.edit(json!({"l2": {"interfaces": ["eth0"]}})).await;
    let workloads = Workloads::on(Host::Node(2), &scenario, &class).await;
    until_served(&workloads).await;

    name_the_gateways(&class).await;
    until_served(&workloads).await;
}
