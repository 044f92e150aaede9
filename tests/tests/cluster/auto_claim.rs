//! A bare LoadBalancer Service gets a claim of its own, where a class opts its namespace in.

use k8s_openapi::api::core::v1::Service;
use lodestone_api::PublicIPPhase::Released;
use lodestone_api::address::object_name;
use lodestone_api::{LOAD_BALANCER_CLASS, PublicIP, PublicIPClaim, PublicIPClass};
use lodestone_tests::Scenario;
use lodestone_tests::manifest::{load_balancer, toolbox};
use serde_json::json;

use crate::steps::*;

async fn opt_in(scenario: &Scenario) -> Pool {
    Pool::new(scenario, 3, json!({"autoClaim": {"namespaceSelector": only(scenario)}})).await
}

#[tokio::test]
async fn an_automatic_claim_counts_against_quota_and_goes_with_its_service() {
    let scenario = Scenario::shared().await;
    let (tenant, pool) = (scenario.tenant("tenant").await, opt_in(&scenario).await);
    set_quota(&scenario, 1).await;
    tenant.create(load_balancer("first")).await;
    until_ingress(&tenant, "first", &[pool.address(1)]).await;
    tenant.create(load_balancer("second")).await;
    assert!(tenant.until_event("second", "WriteRefused").await.contains("exceeded quota"));

    tenant.delete::<Service>("first").await;
    tenant.until_gone::<PublicIPClaim>("auto-first").await;
    scenario.until_gone::<PublicIP>(&object_name(pool.address(1))).await;
    until_ingress(&tenant, "second", &[pool.address(2)]).await;
}

#[tokio::test]
async fn naming_an_automatic_claim_keeps_it_with_the_same_address() {
    let scenario = Scenario::shared().await;
    let (tenant, pool) = (scenario.tenant("tenant").await, opt_in(&scenario).await);
    tenant.create(load_balancer("web")).await;
    let address = tenant.until_bound("auto-web").await[0];

    annotate(&tenant, "web", Some("auto-web")).await;
    let is_kept =
        |claim: &PublicIPClaim| claim.metadata.owner_references.iter().flatten().count() == 0;
    tenant.until("auto-web", "has no owner", is_kept).await;
    until_ingress(&tenant, "web", &[address]).await;
    tenant.delete::<Service>("web").await;
    tenant.create(load_balancer("next").claiming("auto-web")).await;
    until_ingress(&tenant, "next", &[address]).await;

    // A kept claim follows its class's reclaim policy.
    tenant.delete::<Service>("next").await;
    tenant.delete::<PublicIPClaim>("auto-web").await;
    assert_eq!(until_phase(&scenario, address, Released).await.spec.class_name, pool.name);
}

#[tokio::test]
async fn an_automatic_claim_widens_with_its_service_and_outlasts_the_opt_in() {
    let scenario = Scenario::shared().await;
    let pool = opt_in(&scenario).await;
    pool.edit(&scenario, json!({"parameters": {"addresses": [pool.range(1, 3), pool.prefix()]}}))
        .await;
    scenario.create(load_balancer("web").spec(json!({"ipFamilyPolicy": "SingleStack"}))).await;
    until_ingress(&scenario, "web", &[pool.address(1)]).await;

    pool.edit(&scenario, json!({"autoClaim": null})).await;
    scenario.update(load_balancer("web")).await;
    let widened: Service =
        scenario.until("web", "has two addresses", |s| ingress(s).len() == 2).await;
    assert_eq!(ingress(&widened)[0], pool.address(1));
}

#[tokio::test]
async fn one_chart_value_gives_every_bare_service_an_address() {
    let scenario = Scenario::exclusive().await;
    let ours = json!({"loadBalancerClass": LOAD_BALANCER_CLASS});
    scenario.create(toolbox("web")).await;
    scenario.create(load_balancer("web").spec(ours)).await;
    assert!(until_unattached(&scenario, "web", "NoClaim").await.contains("Create a PublicIPClaim"));

    scenario.helm_upgrade(&["autoClaim=true"]).await;
    let pod = scenario.until_running("web").await.remove(0).name;
    for address in scenario.until_ready("auto-web").await {
        until_served(address, &pod).await;
    }

    scenario.helm_upgrade(&[]).await;
    assert!(scenario.get::<PublicIPClass>("public").await.spec.auto_claim.is_none());
}
