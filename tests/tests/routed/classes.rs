//! A class's `bgp` parameters.

use std::net::IpAddr;

use anyhow::ensure;
use ipnet::IpNet;
use lodestone_api::PublicIPClaim;
use lodestone_api::condition::READY;
use lodestone_tests::manifest::HTTP;
use lodestone_tests::{
    Capture, Class, Host, Probe, Scenario, eventually, route_details, until_routed,
};
use serde_json::json;
use xtask::process::Run;

use crate::{NODES, serve};

async fn until_unready(scenario: &Scenario, reason: &str) {
    let says_so =
        |claim: &PublicIPClaim| claim.condition(READY).is_some_and(|c| c.reason == reason);
    scenario.until("web", &format!("says {reason}"), says_so).await;
}

#[tokio::test]
async fn communities_aggregates_and_the_choice_of_peers_reach_the_router() {
    let scenario = Scenario::shared().await;
    let class = Class::routed(&scenario, &NODES).await;
    let web = serve(&scenario, &class, NODES[0]).await;
    let (address, aggregate) =
        (web.addresses[0], IpNet::new(web.addresses[0], 24).unwrap().trunc());
    let has_communities = async || {
        let details = route_details(address);
        let wanted = ["(64500,7) (65535,65281)", "(4200000000, 1, 2)"];
        ensure!(wanted.iter().all(|list| details.matches(list).count() == 2), "{details}");
        Ok(())
    };

    let racks = |names: &[&str]| {
        json!({
            "matchExpressions": [{"key": "lodestone.test/rack", "operator": "In", "values": names}],
        })
    };
    let communities = ["NO-EXPORT, 64500:7", "4200000000:1:2"];
    let (peers, aggregates) = (racks(&["1", "2"]), json!([{"prefix": aggregate.to_string()}]));
    class
        .edit_bgp(
            json!({"communities": communities, "peerSelector": peers, "aggregates": aggregates}),
        )
        .await;
    until_routed(&[address.into(), aggregate], &NODES[..2]).await;
    eventually("both routes have the communities", has_communities).await;

    // A mistyped community must not strip the others, or the routes would spread too far.
    class.edit_bgp(json!({"communities": ["no export"]})).await;
    until_unready(&scenario, "InvalidClass").await;
    Probe::from(Host::Client).page(address, HTTP).await.unwrap();
    has_communities().await.unwrap();

    class.edit_bgp(json!({"communities": null, "peerSelector": racks(&["9"])})).await;
    until_unready(&scenario, "NoPeer").await;
    until_routed(&[address.into(), aggregate], &[]).await;
}

#[tokio::test]
async fn a_packet_for_an_unused_address_of_an_aggregate_does_not_come_back() {
    let scenario = Scenario::shared().await;
    let class = Class::routed(&scenario, &NODES[..1]).await;
    let web = serve(&scenario, &class, NODES[0]).await;
    let aggregate = |ip: &IpAddr| IpNet::new(*ip, if ip.is_ipv4() { 24 } else { 48 }).unwrap();
    let aggregates = Vec::from_iter(web.addresses.iter().map(|ip| aggregate(ip).trunc()));
    let listed = Vec::from_iter(aggregates.iter().map(|one| json!({"prefix": one.to_string()})));
    class.edit_bgp(json!({"aggregates": listed})).await;
    until_routed(&aggregates, &NODES[..1]).await;

    for unused in aggregates.iter().map(|aggregate| aggregate.hosts().nth(200).unwrap()) {
        let capture = Capture::start(NODES[0], &format!("dst host {unused}"));
        let client = Probe::from(Host::Client);
        client.udp(unused, HTTP).unwrap().send(b"anyone?").await.unwrap();
        capture.until("the packet", |_| true).await;
        // This crosses the same link later, so a packet that had come back would be captured by now.
        client.page(web.addresses[usize::from(unused.is_ipv6())], HTTP).await.unwrap();
        assert_eq!(capture.finish().len(), 1, "{unused}");
    }
}

#[tokio::test]
async fn a_class_can_use_l2_and_bgp_together() {
    let scenario = Scenario::shared().await;
    let class =
        Class::with_ranges(&scenario, &["10.1.1.200/31", "fd00:10:1:1::c8/127"], &NODES).await;
    class.edit(json!({"l2": {}, "bgp": {}})).await;
    let web = serve(&scenario, &class, NODES[2]).await;
    until_routed(&web.addresses, &NODES).await;

    let mut arping = Host::Router.command("busybox");
    let answer = arping.args(["arping", "-fw20", "-Irack1", &web.addresses[0].to_string()]).read();
    assert!(answer.unwrap().contains(&NODES[0].mac()));

    // Without BGP routes, the router resolves the address on the rack's own subnet.
    class.edit(json!({"bgp": null})).await;
    until_routed(&web.addresses, &[]).await;
    for address in web.addresses {
        assert_eq!(Probe::from(Host::Client).page(address, HTTP).await.unwrap().pod, web.pod.name);
    }
}
