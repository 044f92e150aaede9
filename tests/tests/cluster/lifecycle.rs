//! An address is held, released and reclaimed as a PersistentVolume is.

use k8s_openapi::api::core::v1::{Namespace as NamespaceObject, Service};
use lodestone_api::PublicIPPhase::{Available, Bound, Released};
use lodestone_api::address::object_name;
use lodestone_api::condition::ATTACHED;
use lodestone_api::{ClaimPhase, PublicIP, PublicIPClaim, PublicIPClass};
use lodestone_tests::Scenario;
use lodestone_tests::manifest::{Manifest, claim, load_balancer};
use serde_json::json;

use crate::steps::*;

#[tokio::test]
async fn a_retained_address_goes_to_no_one_until_an_admin_clears_its_claim_ref() {
    let scenario = Scenario::shared().await;
    let (tenant, pool) =
        (scenario.tenant("tenant").await, Pool::new(&scenario, 1, json!({})).await);
    let address = pool.bind(&tenant, "web").await;
    tenant.delete::<PublicIPClaim>("web").await;
    let released = until_phase(&scenario, address, Released).await;
    assert!(released.spec.claim_ref.unwrap().released_at.is_some());

    // A claim with the old name does not inherit it, even by asking for it.
    tenant.create(pool.claim("web").spec(json!({"publicIPNames": [object_name(address)]}))).await;
    until_refused(&tenant, "web", "PublicIPUnavailable").await;
    tenant.delete::<PublicIPClaim>("web").await;
    tenant.create(pool.claim("web")).await;
    until_refused(&tenant, "web", "Exhausted").await;

    clear_claim_ref(&scenario, address).await;
    assert_eq!(tenant.until_bound("web").await, [address]);
}

#[tokio::test]
async fn an_admin_can_give_a_released_address_back() {
    let scenario = Scenario::shared().await;
    let pool = Pool::new(&scenario, 2, json!({})).await;
    let address = pool.bind(&scenario, "web").await;
    scenario.delete::<PublicIPClaim>("web").await;

    let reservation = json!({"spec": {"claimRef": {"uid": null, "releasedAt": null}}});
    scenario.patch::<PublicIP>(&object_name(address), reservation).await;
    until_phase(&scenario, address, Available).await;
    assert_eq!(pool.bind(&scenario, "web").await, address);
}

#[tokio::test]
async fn deleting_a_namespace_completes_and_leaves_its_address_released() {
    let scenario = Scenario::shared().await;
    let doomed = scenario.another_namespace("doomed").await;
    let address = Pool::new(&scenario, 1, json!({})).await.bind(&doomed, "web").await;
    doomed.create(load_balancer("web").claiming("web")).await;
    doomed.until_condition("web", ATTACHED, true).await;

    scenario.delete::<NamespaceObject>(doomed.name()).await;
    until_phase(&scenario, address, Released).await;
}

#[tokio::test]
async fn a_deleted_address_returns_to_the_range_and_is_reused_last() {
    let scenario = Scenario::shared().await;
    let pool = Pool::new(&scenario, 3, json!({"reclaimPolicy": "Delete"})).await;
    let mut given = Vec::new();
    for _ in 0..5 {
        let address = pool.bind(&scenario, "web").await;
        scenario.delete::<PublicIPClaim>("web").await;
        scenario.until_gone::<PublicIP>(&object_name(address)).await;
        given.push(address);
    }
    assert_eq!(given, [1, 2, 3, 1, 2].map(|last| pool.address(last)));
}

#[tokio::test]
async fn a_claim_can_name_an_available_address_within_its_class_rules() {
    let scenario = Scenario::shared().await;
    let outsider = scenario.another_namespace("outsider").await;
    let pool = Pool::new(&scenario, 9, json!({"namespaceSelector": only(&scenario)})).await;
    let wanted = json!({"publicIPNames": [object_name(pool.address(77))]});

    outsider.create(claim("web").spec(wanted.clone())).await;
    until_refused(&outsider, "web", "WaitingForPublicIP").await;
    scenario.create(pool.public_ip(77)).await;
    until_refused(&outsider, "web", "NamespaceNotAllowed").await;
    scenario.create(claim("mistaken").class("public").spec(wanted.clone())).await;
    until_refused(&scenario, "mistaken", "ClassMismatch").await;
    until_phase(&scenario, pool.address(77), Available).await;

    scenario.create(claim("web").spec(wanted)).await;
    assert_eq!(scenario.until_bound("web").await, [pool.address(77)]);
    assert_eq!(scenario.get::<PublicIPClaim>("web").await.spec.class_name, Some(pool.name));
}

#[tokio::test]
async fn a_reservation_outlives_a_prune_and_a_resync() {
    let scenario = Scenario::shared().await;
    let other = scenario.another_namespace("other").await;
    let pool = Pool::new(&scenario, 2, json!({})).await;
    let reservation = json!({
        "reclaimPolicy": "Delete",
        "claimRef": {"namespace": scenario.name(), "name": "web"},
    });
    scenario.create(pool.public_ip(1).spec(reservation)).await;
    until_phase(&scenario, pool.address(1), Available).await;
    assert_eq!(pool.bind(&other, "web").await, pool.address(2));

    for _ in 0..2 {
        assert_eq!(pool.bind(&scenario, "web").await, pool.address(1));
        until_phase(&scenario, pool.address(1), Bound).await;
        scenario.delete::<PublicIPClaim>("web").await;
        until_phase(&scenario, pool.address(1), Available).await;
    }
    other.create(pool.claim("second")).await;
    until_refused(&other, "second", "Exhausted").await;
}

#[tokio::test]
async fn finalizers_keep_a_claim_its_address_and_its_class_while_a_service_uses_them() {
    let scenario = Scenario::shared().await;
    let pool = Pool::new(&scenario, 2, json!({})).await;
    let address = pool.bind(&scenario, "web").await;
    let name = object_name(address);
    scenario.create(load_balancer("web").claiming("web")).await;
    scenario.until_condition("web", ATTACHED, true).await;

    scenario.start_deleting::<PublicIPClass>(&pool.name).await;
    scenario.start_deleting::<PublicIP>(&name).await;
    scenario.start_deleting::<PublicIPClaim>("web").await;
    until_reason(&scenario, "web", ATTACHED, "InUse").await;
    let explains = |found: &PublicIP| found.status.as_ref().is_some_and(|s| s.message.is_some());
    assert_eq!(
        scenario.until(&name, "says why it stays", explains).await.status.unwrap().phase,
        Bound
    );
    scenario.in_namespace("default").until_event(&pool.name, "ClassTerminating").await;
    scenario.create(pool.claim("late")).await;
    until_refused(&scenario, "late", "ClassTerminating").await;
    assert_eq!(ingress(&scenario.get("web").await), [address]);

    scenario.delete::<Service>("web").await;
    scenario.until_gone::<PublicIPClaim>("web").await;
    scenario.until_gone::<PublicIP>(&name).await;
    scenario.until_gone::<PublicIPClass>(&pool.name).await;
}

#[tokio::test]
async fn a_claim_whose_address_is_removed_by_force_is_lost_until_it_is_put_back() {
    let scenario = Scenario::shared().await;
    let pool = Pool::new(&scenario, 3, json!({})).await;
    let address = pool.bind(&scenario, "web").await;

    force_delete::<PublicIP>(&scenario, &object_name(address)).await;
    assert!(until_refused(&scenario, "web", "Lost").await.contains(&object_name(address)));
    assert_eq!(pool.bind(&scenario, "second").await, pool.address(2));
    assert_eq!(pool.bind(&scenario, "third").await, pool.address(3));
    scenario.create(pool.claim("fourth")).await;
    until_refused(&scenario, "fourth", "Exhausted").await;
    let lost: PublicIPClaim = scenario.get("web").await;
    assert!(lost.addresses().is_empty());
    assert_eq!(lost.status.unwrap().phase, ClaimPhase::Lost);

    scenario.create(pool.public_ip(1)).await;
    assert_eq!(scenario.until_bound("web").await, [address]);
}

#[tokio::test]
async fn removing_a_claims_finalizer_still_releases_its_address() {
    let scenario = Scenario::shared().await;
    let (tenant, pool) =
        (scenario.tenant("tenant").await, Pool::new(&scenario, 2, json!({})).await);
    let address = pool.bind(&tenant, "web").await;
    tenant.create(load_balancer("web").claiming("web")).await;
    tenant.until_condition("web", ATTACHED, true).await;
    until_phase(&scenario, address, Bound).await;

    force_delete::<PublicIPClaim>(&tenant, "web").await;
    assert_eq!(pool.bind(&tenant, "web").await, pool.address(2));
    let released = until_phase(&scenario, address, Released).await;
    assert!(released.spec.claim_ref.unwrap().released_at.is_some());
}

#[tokio::test]
async fn the_schema_refuses_what_would_change_or_double_an_address() {
    let scenario = Scenario::shared().await;
    let pool = Pool::new(&scenario, 2, json!({})).await;
    scenario.create(Manifest::<PublicIPClaim>::new("without-a-spec")).await;
    scenario.until_bound("without-a-spec").await;
    pool.bind(&scenario, "web").await;

    for (spec, refusal) in [
        (json!({"publicIPNames": null}), "publicIPNames cannot be changed"),
        (
            json!({"publicIPNames": [object_name(pool.address(2))]}),
            "publicIPNames cannot be changed",
        ),
        (json!({"className": "public"}), "className cannot be changed"),
        (json!({"family": "IPv6"}), "family can only be changed to Dual"),
    ] {
        let error = scenario.try_patch::<PublicIPClaim>("web", json!({"spec": spec})).await;
        assert!(error.unwrap_err().to_string().contains(refusal), "{spec}");
    }
    for (name, address, refusal) in [
        ("twin", &*pool.address(1).to_string(), "the name must be pip-"),
        ("pip-2001-0db8--1", "2001:0db8::1", "in its shortest form"),
        ("pip-127-0-0-1", "127.0.0.1", "must be one unicast IP address"),
    ] {
        let spec = json!({"className": pool.name, "address": address});
        let error = scenario.try_create(Manifest::<PublicIP>::new(name).spec(spec)).await;
        assert!(error.unwrap_err().to_string().contains(refusal), "{name}");
    }
}
