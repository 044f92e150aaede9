//! What a class hands out, what it reports, and what editing it does.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Node;
use lodestone_api::address::object_name;
use lodestone_api::{DEFAULT_CLASS_ANNOTATION, PublicIP, PublicIPClaim, PublicIPClass, Usage};
use lodestone_tests::manifest::{TCP_ECHO, claim, class};
use lodestone_tests::{Host, Namespace, Probe, Scenario, neighbour};
use serde_json::json;

use crate::steps::*;

/// Waits for the total, bound, released and free counts of IPv4 addresses.
async fn until_counts(admin: &Namespace, class: &str, counts: [u32; 4]) -> PublicIPClass {
    let [total, bound, released, free] = counts;
    let usage =
        Usage { total: total.to_string(), bound, released, reserved: 0, free: free.to_string() };
    let reports =
        |class: &PublicIPClass| class.status.iter().any(|s| s.ipv4.as_ref() == Some(&usage));
    admin.until(class, &format!("reports {usage:?}"), reports).await
}

#[tokio::test]
async fn an_exhausted_class_serves_the_oldest_claim_first() {
    let scenario = Scenario::shared().await;
    let pool = Pool::new(&scenario, 1, json!({})).await;
    until_counts(&scenario, &pool.name, [1, 0, 0, 1]).await;
    let first = pool.bind(&scenario, "first").await;
    for name in ["z-older", "m-middle", "a-younger"] {
        scenario.create(pool.claim(name)).await;
        assert!(until_refused(&scenario, name, "Exhausted").await.contains(&pool.name));
    }

    pool.edit(&scenario, json!({"parameters": {"addresses": [pool.range(1, 2)]}})).await;
    assert_eq!(scenario.until_bound("z-older").await, [pool.address(2)]);
    scenario.delete::<PublicIPClaim>("first").await;
    until_counts(&scenario, &pool.name, [2, 1, 1, 0]).await;
    scenario.start_deleting::<PublicIP>(&object_name(first)).await;
    assert_eq!(scenario.until_bound("m-middle").await, [first]);
    until_refused(&scenario, "a-younger", "Exhausted").await;
}

#[tokio::test]
async fn a_dual_claim_binds_both_families_or_neither() {
    let scenario = Scenario::shared().await;
    let pool = Pool::new(&scenario, 2, json!({})).await;
    scenario.create(pool.claim("dual").dual()).await;
    assert!(until_refused(&scenario, "dual", "Exhausted").await.contains("IPv6"));
    assert_eq!(pool.bind(&scenario, "single").await, pool.address(1));
    until_counts(&scenario, &pool.name, [2, 1, 0, 1]).await;

    pool.edit(&scenario, json!({"parameters": {"addresses": [pool.range(1, 2), pool.prefix()]}}))
        .await;
    assert_eq!(scenario.until_bound("dual").await.len(), 2);
    let status = until_counts(&scenario, &pool.name, [2, 2, 0, 0]).await.status.unwrap();
    assert!(status.cidrs.contains(&pool.prefix()));

    // A claim that is widened keeps the address that it has.
    scenario.update(pool.claim("single").dual()).await;
    let widened = scenario.until_bound("single").await;
    assert!(widened[0] == pool.address(1) && widened[1].is_ipv6());
    let free = ((1_u128 << 80) - 2).to_string();
    let counts =
        |class: &PublicIPClass| class.status.iter().flat_map(|s| &s.ipv6).any(|u| u.free == free);
    scenario.until(&pool.name, "counts its /48", counts).await;
}

#[tokio::test]
async fn addresses_that_the_segment_and_its_hosts_use_are_never_handed_out() {
    let scenario = Scenario::shared().await;
    let name = scenario.unique("segment");
    // The ranges cover the network address, the router, the API server, the nodes, and two unused
    // addresses.
    let ranges = [
        "203.0.113.0 - 203.0.113.2",
        "203.0.113.11-203.0.113.14",
        "2001:DB8:113:0::/127",
        "2001:db8:113::ffff",
    ];
    scenario.create(class(&name, &ranges)).await;
    scenario.create(claim("web").class(&name).dual()).await;
    let unused: [IpAddr; 2] = ["203.0.113.14", "2001:db8:113::ffff"].map(|ip| ip.parse().unwrap());
    assert_eq!(scenario.until_bound("web").await, unused);
    until_counts(&scenario, &name, [1, 1, 0, 0]).await;

    // The default class is a /25 that ends with the segment's broadcast address.
    let public: PublicIPClass = scenario.get("public").await;
    assert_eq!(public.status.unwrap().ipv4.unwrap().total, "127");
}

#[tokio::test]
async fn where_classes_overlap_the_older_one_has_the_range() {
    let scenario = Scenario::shared().await;
    let older = Pool::new(&scenario, 2, json!({})).await;
    // The newer class's name also sorts later, which breaks a tie within the same second.
    let newer = scenario.unique("newer");
    scenario.create(class(&newer, &[&older.range(1, 3)])).await;
    let event = scenario.in_namespace("default").until_event(&newer, "Overlapping").await;
    assert!(event.contains(&older.name), "{event}");

    scenario.create(claim("web").class(&newer)).await;
    assert_eq!(scenario.until_bound("web").await, [older.address(3)]);
    until_counts(&scenario, &newer, [1, 1, 0, 0]).await;
    until_counts(&scenario, &older.name, [2, 0, 0, 2]).await;
}

#[tokio::test]
async fn a_class_that_cannot_work_says_why_and_hands_out_nothing() {
    let scenario = Scenario::shared().await;
    scenario.create(claim("orphan").class(&scenario.unique("absent"))).await;
    until_refused(&scenario, "orphan", "ClassNotFound").await;

    let foreign = Pool::new(&scenario, 2, json!({"provisioner": "example.com"})).await;
    scenario.create(foreign.claim("foreign")).await;
    until_refused(&scenario, "foreign", "UnsupportedProvisioner").await;

    let pool = Pool::new(&scenario, 2, json!({"parameters": {"exclude": ["198.18.0.x"]}})).await;
    scenario.create(pool.claim("web")).await;
    let message = until_refused(&scenario, "web", "InvalidClass").await;
    assert!(message.contains("spec.parameters.exclude: \"198.18.0.x\""), "{message}");
    pool.edit(&scenario, json!({"paused": true, "parameters": {"exclude": [pool.address(1)]}}))
        .await;
    until_refused(&scenario, "web", "Paused").await;
    pool.edit(&scenario, json!({"paused": false})).await;
    assert_eq!(scenario.until_bound("web").await, [pool.address(2)]);
}

#[tokio::test]
async fn a_claim_waits_while_there_is_no_default_class_or_more_than_one() {
    let scenario = Scenario::exclusive().await;
    let pool = Pool::new(&scenario, 2, json!({})).await;
    let set_default = async |class: &str, value: &str| {
        let patch = json!({"metadata": {"annotations": {DEFAULT_CLASS_ANNOTATION: value}}});
        scenario.patch::<PublicIPClass>(class, patch).await;
    };
    set_default(&pool.name, "true").await;
    scenario.in_namespace("default").until_event(&pool.name, "SeveralDefaultClasses").await;
    scenario.create(claim("web")).await;
    let message = until_refused(&scenario, "web", "SeveralDefaultClasses").await;
    assert!(message.contains("public") && message.contains(&pool.name), "{message}");
    set_default("public", "false").await;
    assert_eq!(scenario.until_bound("web").await, [pool.address(1)]);

    // The first claim's address delays the deletion. A terminating class is no longer a default.
    scenario.start_deleting::<PublicIPClass>(&pool.name).await;
    scenario.in_namespace("default").until_event(&pool.name, "ClassTerminating").await;
    scenario.create(claim("next")).await;
    until_refused(&scenario, "next", "NoDefaultClass").await;
    set_default("public", "true").await;
    scenario.until_bound("next").await;
}

#[tokio::test]
async fn no_edit_to_a_class_renumbers_or_interrupts_a_bound_address() {
    let scenario = Scenario::shared().await;
    let name = scenario.unique("edited");
    scenario.create(class(&name, &["203.0.113.40"])).await;
    scenario.create(claim("web").class(&name)).await;
    let pod = deploy(&scenario, "web", "web").await;
    let address = scenario.until_ready("web").await[0];
    let holder = neighbour(address).await.unwrap();
    let mut connection = Probe::from(Host::Client).connect(address, TCP_ECHO).await.unwrap();

    let nobody = json!({"matchLabels": {"nothing": "has-this"}});
    for spec in [
        json!({"parameters": {"addresses": ["203.0.113.41"]}}),
        json!({"parameters": {"addresses": ["not an address"], "exclude": ["203.0.113.40"]}}),
        json!({"namespaceSelector": nobody, "perNamespaceLimit": {"ipv4": 0}, "paused": true}),
        json!({"reclaimPolicy": "Delete", "parameters": {"nodeSelector": nobody}}),
        json!({"parameters": {"nodeSelector": null, "l2": {"interfaces": ["absent0"]}}}),
    ] {
        let edited: PublicIPClass = scenario.patch(&name, json!({"spec": spec})).await;
        let has_seen = |class: &PublicIPClass| {
            let mut conditions = class.status.iter().flat_map(|status| &status.conditions);
            conditions.any(|condition| condition.observed_generation == edited.metadata.generation)
        };
        scenario.until(&name, "has seen the edit", has_seen).await;
        assert_eq!(scenario.until_ready("web").await, [address], "{spec}");
        assert_eq!(neighbour(address).await, Some(holder), "{spec}");
        connection.echo(1000).await.unwrap();
    }

    // A selector that another node fits moves the address there, with its connections.
    let other = scenario.nodes().into_iter().find(|node| *node != holder).unwrap();
    let labels = scenario.get::<Node>(&other.to_string()).await.metadata.labels;
    let parameters = json!({"l2": null, "nodeSelector": {"matchLabels": labels}});
    scenario.patch::<PublicIPClass>(&name, json!({"spec": {"parameters": parameters}})).await;
    let has_moved =
        |claim: &PublicIPClaim| claim.status.iter().any(|s| s.nodes == [other.to_string()]);
    assert_eq!(scenario.until("web", "has moved", has_moved).await.addresses(), [address]);
    scenario.until_ready("web").await;
    assert_eq!(neighbour(address).await, Some(other));
    connection.echo(1000).await.unwrap();
    until_served(address, &pod).await;
}
