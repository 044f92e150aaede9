//! What a tenant, with the stock `edit` role, can and cannot do to others and to a class.

use k8s_openapi::api::core::v1::Service;
use kube::api::{Patch, PatchParams};
use lodestone_api::PublicIPPhase::{Bound, Conflict};
use lodestone_api::address::object_name;
use lodestone_api::{PublicIP, PublicIPClaim, PublicIPClass, PublicIPNode};
use lodestone_tests::manifest::{claim, class, load_balancer};
use lodestone_tests::{Namespace, Object, Scenario, eventually};
use serde_json::json;

use crate::steps::*;

fn is_forbidden<T>(result: kube::Result<T>) -> bool {
    matches!(result, Err(kube::Error::Api(status)) if status.is_forbidden())
}

async fn cannot_write_status<K: Object>(user: &Namespace, name: &str) -> bool {
    let patch = Patch::Merge(json!({"status": {}}));
    is_forbidden(user.api::<K>().patch_status(name, &PatchParams::default(), &patch).await)
}

#[tokio::test]
async fn tenants_write_only_their_own_claims() {
    let scenario = Scenario::shared().await;
    let pool = Pool::new(&scenario, 9, json!({})).await;
    for role in ["edit", "admin"] {
        let tenant = scenario.service_account(role, role).await;
        let address = object_name(pool.bind(&tenant, role).await);
        tenant.create(load_balancer(role)).await;

        assert!(cannot_write_status::<PublicIPClaim>(&tenant, role).await);
        assert!(cannot_write_status::<Service>(&tenant, role).await);
        assert!(cannot_write_status::<PublicIP>(&tenant, &address).await);
        assert!(cannot_write_status::<PublicIPClass>(&tenant, &pool.name).await);
        assert!(is_forbidden(tenant.try_patch::<PublicIP>(&address, json!({})).await));
        assert!(is_forbidden(tenant.try_patch::<PublicIPClass>(&pool.name, json!({})).await));
        assert!(is_forbidden(tenant.try_patch::<PublicIPNode>("node1", json!({})).await));
        assert!(is_forbidden(tenant.try_create(pool.public_ip(9)).await));
        assert!(is_forbidden(tenant.try_create(class(&scenario.unique(role), &[])).await));
        assert!(is_forbidden(tenant.in_namespace("default").try_create(claim("web")).await));
    }
    let viewer = scenario.service_account("view", "view").await;
    viewer.until_bound("edit").await;
    assert!(is_forbidden(viewer.try_create(claim("web")).await));
}

#[tokio::test]
async fn a_tenant_cannot_take_an_address_by_naming_it_or_by_forging_a_status() {
    let scenario = Scenario::shared().await;
    let pool = Pool::new(&scenario, 9, json!({})).await;
    let address = pool.bind(&scenario, "web").await;
    let rival = scenario.another_namespace("rival").await.tenant("tenant").await;

    rival.create(pool.claim("web").spec(json!({"publicIPNames": [object_name(address)]}))).await;
    let message = until_refused(&rival, "web", "PublicIPUnavailable").await;
    assert!(!message.contains(scenario.name()), "it names the owner: {message}");
    let forged = json!({"status": {"allocating": [object_name(pool.address(7))]}});
    rival.create(pool.claim("forged").with(forged)).await;
    assert_eq!(rival.until_bound("forged").await, [pool.address(2)]);
    assert_eq!(scenario.until_bound("web").await, [address]);
}

#[tokio::test]
async fn a_class_serves_only_the_namespaces_that_it_selects() {
    let scenario = Scenario::shared().await;
    let selector = json!({"matchLabels": {"customer": scenario.name()}});
    let pool = Pool::new(&scenario, 2, json!({"namespaceSelector": selector})).await;
    let tenant = scenario.tenant("tenant").await;
    tenant.create(pool.claim("web")).await;
    until_refused(&tenant, "web", "NamespaceNotAllowed").await;

    let label = ["label", "namespace", scenario.name(), &format!("customer={}", scenario.name())];
    tenant.kubectl(&label).await.unwrap_err();
    scenario.kubectl(&label).await.unwrap();
    tenant.until_bound("web").await;
}

#[tokio::test]
async fn a_stock_quota_limits_claims_and_counts_released_addresses() {
    let scenario = Scenario::shared().await;
    let (tenant, pool) =
        (scenario.tenant("tenant").await, Pool::new(&scenario, 9, json!({})).await);
    let first = pool.bind(&tenant, "first").await;
    pool.bind(&tenant, "second").await;
    // The quota comes after the claims, because Kubernetes may overwrite the count of concurrent
    // claims with an older one.
    set_quota(&scenario, 2).await;
    let error = tenant.try_create(pool.claim("third")).await.unwrap_err();
    assert!(error.to_string().contains("exceeded quota"), "{error}");

    tenant.delete::<PublicIPClaim>("first").await;
    eventually("the quota admits a claim", async || {
        Ok(tenant.try_create(pool.claim("third")).await?)
    })
    .await;
    until_refused(&tenant, "third", "QuotaExceeded").await;
    clear_claim_ref(&scenario, first).await;
    assert_eq!(tenant.until_bound("third").await, [first]);
}

/// Claims and deletes `times` addresses, after which this tenant is refused and others are not.
async fn churn(scenario: &Scenario, pool: Pool, times: u8, refusal: &str) {
    let tenant = scenario.tenant("tenant").await;
    for _ in 0..times {
        pool.bind(&tenant, "web").await;
        tenant.delete::<PublicIPClaim>("web").await;
    }
    tenant.create(pool.claim("web")).await;
    until_refused(&tenant, "web", refusal).await;
    let other = scenario.another_namespace("other").await;
    assert_eq!(pool.bind(&other, "web").await, pool.address(times + 1));

    scenario.start_deleting::<PublicIP>(&object_name(pool.address(1))).await;
    tenant.until_bound("web").await;
}

#[tokio::test]
async fn released_addresses_count_against_the_per_namespace_limit() {
    let scenario = Scenario::shared().await;
    let pool = Pool::new(&scenario, 9, json!({"perNamespaceLimit": {"ipv4": 2}})).await;
    churn(&scenario, pool, 2, "LimitExceeded").await;
}

#[tokio::test]
async fn a_loop_of_claims_cannot_drain_a_class_with_default_settings() {
    let scenario = Scenario::shared().await;
    churn(&scenario, Pool::new(&scenario, 30, json!({})).await, 16, "TooManyReleased").await;
}

#[tokio::test]
async fn a_service_with_an_address_it_was_not_granted_shows_as_a_conflict() {
    let scenario = Scenario::shared().await;
    scenario.create(claim("web")).await;
    let pod = deploy(&scenario, "web", "web").await;
    let address = scenario.until_ready("web").await[0];

    let other = scenario.another_namespace("other").await;
    other.create(load_balancer("squatter")).await;
    write_ingress(&other, "squatter", &[address]).await;
    let message = until_phase(&scenario, address, Conflict).await.status.unwrap().message.unwrap();
    assert!(message.contains(&format!("{}/squatter", other.name())), "{message}");
    assert_eq!(scenario.until_ready("web").await, [address]);
    until_served(address, &pod).await;
    write_ingress(&other, "squatter", &[]).await;
    until_phase(&scenario, address, Bound).await;

    other.patch::<Service>("squatter", json!({"spec": {"externalIPs": [address]}})).await;
    until_phase(&scenario, address, Conflict).await;
    other.delete::<Service>("squatter").await;
    until_phase(&scenario, address, Bound).await;
}
