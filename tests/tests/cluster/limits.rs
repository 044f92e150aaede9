//! Objects at and past the limits work or are refused, and an admin's mistake harms no one.

use anyhow::ensure;
use k8s_openapi::api::core::v1::Service;
use lodestone_api::address::object_name;
use lodestone_api::condition::{OVERLAPPING, READY};
use lodestone_api::{EgressIdentity, PublicIP, PublicIPClass};
use lodestone_tests::manifest::{
    HTTP, TOOLBOX_HTTP, claim, class, identity, load_balancer, toolbox,
};
use lodestone_tests::oversized::{source_ranges, tcp_ports, wide_ranges};
use lodestone_tests::{Attached, Family, Host, Probe, Scenario, Server, eventually};
use serde_json::json;

use crate::steps::until_reason;

#[tokio::test]
async fn large_objects_work_or_are_refused_and_another_tenant_is_served() {
    let scenario = Scenario::shared().await;
    let (greedy, other) =
        (scenario.tenant("tenant").await, scenario.another_namespace("other").await);
    let large = |ports, ranges: Vec<String>| {
        let spec = json!({
            "ports": tcp_ports(ports, TOOLBOX_HTTP),
            "loadBalancerSourceRanges": ranges,
            "allocateLoadBalancerNodePorts": false,
        });
        load_balancer("web").claiming("web").spec(spec)
    };
    let error = greedy.try_create(large(10_001, vec![])).await.unwrap_err();
    assert!(error.to_string().contains("up to 2048 ports"), "{error}");

    let client =
        Family::BOTH.map(|family| ipnet::IpNet::from(Host::Client.address(family)).to_string());
    let ranges = [source_ranges(Family::V4, 2700), source_ranges(Family::V6, 5000), client.into()];
    greedy.create(large(320, ranges.concat())).await;
    greedy.create(identity("nat").spec(json!({"destinations": wide_ranges(120)}))).await;
    other
        .create(
            load_balancer("web")
                .claiming("web")
                .spec(json!({"loadBalancerSourceRanges": ranges[2]})),
        )
        .await;
    for (tenant, name) in [(&greedy, "web"), (&greedy, "nat"), (&other, "web")] {
        tenant.create(claim(name).dual()).await;
        tenant.create(toolbox(name)).await;
    }
    for (tenant, port) in [(&greedy, 1), (&greedy, 320), (&other, HTTP)] {
        for address in tenant.until_ready("web").await {
            let page = async || Probe::from(Host::Client).impatient().page(address, port).await;
            eventually("the client is served", page).await;
            let stranger = Probe::from(Host::Router).impatient();
            stranger.page(address, port).await.map(drop).unwrap_err();
        }
    }
    let report = greedy.publicip("explain web").await.stdout;
    assert!(report.contains("and 312 more") && report.len() < 4000, "{report}");

    let says_why = |identity: &EgressIdentity| {
        let mut conditions = identity.status.iter().flat_map(|status| &status.conditions);
        conditions.any(|one| one.type_ == READY && one.reason == "TooManyDestinations")
    };
    greedy.until("nat", "has too many destinations", says_why).await;
    let nat = Attached::until_ready(&greedy, "nat").await;
    Probe::from(&nat.pod).leaves_as(&nat.addresses, &Server::outside()).await.unwrap();

    // Admission does not count the source ranges in the legacy annotation, so the controller must.
    let annotation = json!({lodestone_api::SOURCE_RANGES_ANNOTATION: source_ranges(Family::V4, 10_001).join(",")});
    let patch = json!({"metadata": {"annotations": annotation}, "spec": {"loadBalancerSourceRanges": null}});
    greedy.patch::<Service>("web", patch).await;
    until_reason(&greedy, "web", READY, "TooManySourceRanges").await;
}

#[tokio::test]
async fn a_bound_address_cannot_be_patched_away_and_the_clusters_own_are_never_handed_out() {
    let scenario = Scenario::shared().await;
    scenario.create(claim("web")).await;
    let name = object_name(scenario.until_bound("web").await[0]);
    let is_on_record = |one: &PublicIP| one.status.as_ref().is_some_and(|s| s.binding.is_some());
    scenario.until(&name, "is seen bound", is_on_record).await;
    for claim_ref in [json!(null), json!({"namespace": "other"}), json!({"uid": "another"})] {
        let patch = json!({"spec": {"claimRef": claim_ref}});
        let error = scenario.try_patch::<PublicIP>(&name, patch).await.unwrap_err();
        assert!(error.to_string().contains("/web has this address"), "{error}");
    }

    let name = scenario.unique("inside");
    scenario.create(class(&name, &["10.96.0.0/24", "10.244.1.0/28"])).await;
    scenario.create(claim("inside").class(&name)).await;
    eventually("the class says why", async || {
        let status = scenario.get::<PublicIPClass>(&name).await.status.unwrap_or_default();
        let reasons = status.conditions.iter().map(|one| (&*one.type_, &*one.reason));
        ensure!(
            reasons.eq([(READY, "ClusterNetwork"), (OVERLAPPING, "ClusterNetwork")]),
            "{status:?}"
        );
        Ok(())
    })
    .await;
    until_reason(&scenario, "inside", lodestone_api::condition::BOUND, "Exhausted").await;
}
