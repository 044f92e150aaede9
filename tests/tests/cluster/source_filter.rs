//! A switch that drops packets whose source address is not their port's, as hosters' do.

use lodestone_api::PublicIPNode;
use lodestone_tests::manifest::{HTTP, TCP_ECHO};
use lodestone_tests::{
    Class, Family, Host, Netns, Probe, Scenario, TemporaryChange, Workloads, eventually,
};
use serde_json::json;

const HOLDER: Host = Host::Node(1);
const PODS: Host = Host::Node(2);

/// The nodes' ports carry only the segment's and the pods' addresses, and only the holder's port
/// carries the public ones.
fn filter_sources(workloads: &Workloads) -> TemporaryChange {
    let rules = workloads.addresses().into_iter().map(|address| {
        let family = if address.is_ipv4() { "ip" } else { "ip6" };
        format!("iifname != {HOLDER} {family} saddr {address} drop\n")
    });
    let chain = format!(
        "chain from_node {{ type filter hook prerouting priority 0;
            iifname != \"node*\" accept
            ip saddr != {{ 0.0.0.0, 10.0.0.0/8, 203.0.113.0/24 }} drop
            ip6 saddr != {{ ::, fc00::/7, fe80::/10, 2001:db8:113::/64 }} drop
            {}
        }}",
        String::from_iter(rules)
    );
    Netns::from(Host::Switch).add_table("bridge source_filter", &chain)
}

async fn until_nodes_say(scenario: &Scenario, is_filtered: bool) {
    let says_so = |node: &PublicIPNode| {
        node.spec.links.iter().any(|link| link.filters_sources) == is_filtered
    };
    for node in scenario.nodes() {
        scenario.until(&node.to_string(), "knows whether its port filters", says_so).await;
    }
}

#[tokio::test]
async fn nodes_notice_a_switch_that_filters_sources_and_a_class_can_force_the_tunnel() {
    let scenario = Scenario::exclusive().await;
    let class = Class::on(&scenario, &[HOLDER]).await;
    let workloads = Workloads::on(PODS, &scenario, &class).await;
    let client = Probe::from(Host::Client);
    let mut earlier = client.connect(workloads.web.addresses[0], TCP_ECHO).await.unwrap();

    let filter = filter_sources(&workloads);
    until_nodes_say(&scenario, true).await;
    workloads.serves().await.unwrap();
    earlier.echo(200_000).await.unwrap();
    for &address in &workloads.web.addresses {
        client.connect(address, TCP_ECHO).await.unwrap().echo(200_000).await.unwrap();
    }
    drop(filter);
    until_nodes_say(&scenario, false).await;

    // This filter lets the nodes' own tests through, so only the class can make them tunnel.
    let chain = format!(
        "chain from_node {{ type filter hook prerouting priority 0;
            iifname {HOLDER} ip saddr {} drop
        }}",
        Host::Client.address(Family::V4)
    );
    let _filter = Netns::from(Host::Switch).add_table("bridge client_filter", &chain);
    let page = async || client.impatient().page(workloads.web.addresses[0], HTTP).await;
    assert!(page().await.is_err());
    class.edit(json!({"l2": {"tunnel": true}})).await;
    eventually("the client is served through the tunnel", page).await;
}
