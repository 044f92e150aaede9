//! Tests of the binding rules that need a whole cluster to themselves.

use lodestone_api::{CLAIM_QUOTA, DEFAULT_CLASS_ANNOTATION};
use serde_json::{Value, json};

use super::cluster::{Cluster, name};
use super::objects::*;
use super::replica::Replica;
use crate::object::Kind;
use crate::write::Outcome;

fn deleting(addresses: &[&str]) -> Cluster {
    let mut cluster = Cluster::new(addresses);
    cluster.patch(Kind::Class, "public", json!({"spec": {"reclaimPolicy": "Delete"}}));
    cluster
}

#[test]
fn nothing_is_written_or_streamed_until_every_kind_is_listed() {
    let mut cluster = Cluster::new(&["192.0.2.0/28"]);
    cluster.store.create(Kind::Claim, object(TENANT, "web", json!({})));
    for missing in Kind::WATCHED {
        let mut leader = Replica::unsynced(false);
        let others = Kind::WATCHED.into_iter().filter(|kind| *kind != missing);
        others.for_each(|kind| leader.list(&cluster.store, kind));
        assert!(leader.next_job().is_none() && leader.revision == 0, "{missing:?}");
        leader.list(&cluster.store, missing);
        assert!(leader.next_job().is_some());
    }
}

#[test]
fn nothing_is_handed_out_before_an_agent_has_described_the_network() {
    let mut cluster = Cluster::new(&["203.0.113.0/29"]);
    NODES.into_iter().for_each(|node| cluster.delete(Kind::PublicIPNode, node));
    assert_eq!(cluster.claim("web"), "WaitingForAgents");
    cluster.report("node1", vec![link("eth0", "203.0.113.2/29", "203.0.113.1")]);
    assert_eq!(cluster.outcome("web"), "203.0.113.3");
    let rest = ["a", "b", "c", "d"].map(|claim| cluster.claim(claim));
    assert_eq!(rest, ["203.0.113.4", "203.0.113.5", "203.0.113.6", "Exhausted"]);
}

#[test]
fn a_public_ip_at_a_nodes_address_is_neither_bound_nor_silenced() {
    let mut cluster = Cluster::new(&[]);
    cluster.create(Kind::PublicIP, public_ip("203.0.113.11", Value::Null));
    assert_eq!(cluster.claim("web"), "Exhausted");
    assert_eq!(cluster.get(Kind::PublicIP, &name("203.0.113.11"))["status"]["phase"], "Conflict");
    assert!(cluster.leader.streamed.is_empty());
}

#[test]
fn freed_addresses_are_reused_in_the_order_freed_by_any_leader() {
    let mut cluster = deleting(&["192.0.2.1-192.0.2.4"]);
    ["a", "b", "c"].into_iter().for_each(|claim| _ = cluster.claim(claim));
    ["c", "a", "b"].into_iter().for_each(|claim| cluster.delete(Kind::Claim, claim));
    cluster.replace_leader();
    cluster.connect(NODES[0]);
    let next = ["d", "e", "f", "g"].map(|claim| cluster.claim(claim));
    assert_eq!(next, ["192.0.2.4", "192.0.2.3", "192.0.2.1", "192.0.2.2"]);
}

#[test]
fn an_address_that_is_freed_again_at_once_goes_to_the_back() {
    let mut cluster = deleting(&["192.0.2.1-192.0.2.2"]);
    ["a", "b"].into_iter().for_each(|claim| _ = cluster.claim(claim));
    ["a", "b"].into_iter().for_each(|claim| cluster.delete(Kind::Claim, claim));
    // The address is bound and released again before the class is next reconciled.
    let claim_ref = json!({
        "namespace": "tenant",
        "name": "c",
        "uid": "gone",
        "releasedAt": "2027-01-01T00:00:00Z",
    });
    let released =
        with(public_ip("192.0.2.1", claim_ref), json!({"spec": {"reclaimPolicy": "Delete"}}));
    cluster.create(Kind::PublicIP, released);
    assert_eq!(["d", "e"].map(|claim| cluster.claim(claim)), ["192.0.2.2", "192.0.2.1"]);
}

#[test]
fn more_addresses_than_the_class_remembers_can_be_freed_at_once() {
    let mut cluster = Cluster::new(&["10.0.0.0/20"]);
    for n in 0..1100 {
        let leaving = json!({"metadata": {
            "deletionTimestamp": "2027-01-01T00:00:00Z",
            "finalizers": [lodestone_api::FINALIZER],
        }});
        let address = format!("10.0.{}.{}", n / 256, n % 256);
        cluster.store.create(Kind::PublicIP, with(public_ip(&address, Value::Null), leaving));
    }
    cluster.settle();
    assert_eq!(cluster.store.all(Kind::PublicIP).count(), 0);
    let freed = &cluster.get(Kind::Class, "public")["status"]["recentlyFreed"];
    assert_eq!(freed.as_array().unwrap().len(), 1024);
}

#[test]
fn claims_made_at_once_are_served_in_order_of_arrival() {
    let mut cluster = Cluster::new(&["192.0.2.1-192.0.2.2"]);
    for claim in ["z", "y", "x"] {
        cluster.store.create(Kind::Claim, object(TENANT, claim, json!({})));
    }
    cluster.settle();
    assert_eq!(
        ["z", "y", "x"].map(|c| cluster.outcome(c)),
        ["192.0.2.1", "192.0.2.2", "Exhausted"]
    );
}

#[test]
fn a_missing_default_and_two_defaults_each_leave_a_claim_pending() {
    let mut cluster = Cluster::new(&["192.0.2.0/28"]);
    let default = |value| json!({"metadata": {"annotations": {DEFAULT_CLASS_ANNOTATION: value}}});
    cluster.create(Kind::Class, with(class("other", &["198.51.100.7"]), default("true")));
    assert_eq!(cluster.claim("web"), "SeveralDefaultClasses");
    assert!(cluster.has_event("other", "SeveralDefaultClasses"));
    cluster.patch(Kind::Class, "public", default("false"));
    assert_eq!(cluster.outcome("web"), "198.51.100.7");
    cluster.patch(Kind::Class, "other", default("false"));
    assert_eq!(cluster.claim("next"), "NoDefaultClass");
}

#[test]
fn naming_addresses_keeps_them_from_others_only_within_the_class_rules() {
    let mut cluster = Cluster::new(&["192.0.2.1-192.0.2.4"]);
    cluster.patch(Kind::Class, "public", json!({"spec": {"perNamespaceLimit": {"ipv4": 2}}}));
    let name_one = |cluster: &mut Cluster, address| {
        let outcome = cluster.claim_in(RIVAL, address, json!({"publicIPNames": [name(address)]}));
        assert_eq!(outcome, "WaitingForPublicIP");
    };
    name_one(&mut cluster, "192.0.2.1");
    assert_eq!(cluster.claim("a"), "192.0.2.2");
    name_one(&mut cluster, "192.0.2.3");
    name_one(&mut cluster, "192.0.2.4");
    assert_eq!(cluster.claim("b"), "192.0.2.1");
}

#[test]
fn a_quota_counts_a_released_dual_claim_once() {
    let mut cluster = Cluster::new(&["192.0.2.0/28", "2001:db8::/48"]);
    cluster.create(Kind::Quota, object(TENANT, "quota", json!({"hard": {CLAIM_QUOTA: "2"}})));
    cluster.claim_in(TENANT, "dual", json!({"family": "Dual"}));
    cluster.delete(Kind::Claim, "dual");
    assert_eq!(["a", "b"].map(|claim| cluster.claim(claim)), ["192.0.2.1", "QuotaExceeded"]);
    cluster.patch(Kind::Quota, "quota", json!({"spec": {"hard": {CLAIM_QUOTA: "2k"}}}));
    assert_eq!(cluster.outcome("b"), "192.0.2.2");
}

#[test]
fn applying_a_backup_over_a_live_binding_changes_nothing() {
    let mut cluster = deleting(&["192.0.2.0/28"]);
    let address = cluster.claim("web");
    cluster.patch(
        Kind::PublicIP,
        &name(&address),
        json!({"spec": {"claimRef": {"uid": "from-backup"}}}),
    );
    assert_eq!((cluster.outcome("web"), cluster.reason("web", "Bound")), (address, "Bound"));
}

#[test]
fn an_address_whose_claim_ref_is_wiped_goes_back_to_its_claim_and_not_to_an_older_one() {
    let mut cluster = Cluster::new(&[]);
    cluster.claim_in(RIVAL, "lurker", json!({"publicIPNames": [name("192.0.2.1")]}));
    let reserved = json!({"namespace": TENANT, "name": "web"});
    cluster.create(Kind::PublicIP, public_ip("192.0.2.1", reserved));
    assert_eq!(cluster.claim("web"), "192.0.2.1");
    cluster.patch(Kind::PublicIP, &name("192.0.2.1"), json!({"spec": {"claimRef": null}}));
    assert_eq!(["web", "lurker"].map(|c| cluster.outcome(c)), ["192.0.2.1", "PublicIPUnavailable"]);
}

#[test]
fn an_automatic_claim_restored_with_a_stale_owner_keeps_its_address() {
    let mut cluster = Cluster::new(&["192.0.2.0/28"]);
    cluster.patch(Kind::Class, "public", json!({"spec": {"autoClaim": {}}}));
    cluster.claim("first");
    cluster.create(Kind::Service, service("web", "", 80));
    let address = cluster.outcome("auto-web");

    let mut restored = Cluster::new(&["192.0.2.0/28"]);
    restored.store.version += cluster.store.version;
    let object = |kind, name: &str| with(cluster.get(kind, name).clone(), json!({"status": null}));
    restored.patch(Kind::Class, "public", json!({"spec": {"autoClaim": {}}}));
    restored.create(Kind::PublicIP, object(Kind::PublicIP, &name(&address)));
    restored.create(Kind::Claim, object(Kind::Claim, "auto-web"));
    restored.create(Kind::Service, object(Kind::Service, "web"));
    // The garbage collector deletes the claim, since the Service's UID has changed.
    restored.delete(Kind::Claim, "auto-web");
    assert_eq!(restored.outcome("auto-web"), address);
}

#[test]
fn an_unreadable_object_is_reported_and_its_address_is_kept() {
    let mut cluster = Cluster::new(&["192.0.2.1-192.0.2.2"]);
    let bad = json!({"spec": {"reclaimPolicy": "Recycle", "family": "IPv5"}});
    cluster.create(Kind::PublicIP, with(public_ip("192.0.2.1", Value::Null), bad.clone()));
    cluster.create(Kind::Claim, with(object(TENANT, "bad", json!({})), bad));
    assert_eq!(cluster.claim("web"), "192.0.2.2");
    assert!(
        cluster.has_event("bad", "Unreadable")
            && cluster.has_event(&name("192.0.2.1"), "Unreadable")
    );
}

#[test]
fn a_class_is_protected_before_it_has_an_address() {
    let Cluster { mut store, leader, .. } = Cluster::new(&["192.0.2.0/28"]);
    let mut leader = leader.with_an_agent();
    store.create(Kind::Class, class("new", &["198.51.100.7"]));
    leader.watch(&store, Kind::Class, 1);
    assert!(leader.next_job().is_none(), "a class waits for its turn");
    store.create(Kind::Claim, object(TENANT, "web", json!({"className": "new"})));
    while store.all(Kind::PublicIP).count() == 0 {
        assert!(leader.step(&mut store));
    }
    assert!(store.all(Kind::Class).all(|class| class["metadata"]["finalizers"][0].is_string()));
}

#[test]
fn a_claim_whose_writes_are_refused_holds_up_no_other() {
    let Cluster { mut store, leader, .. } = Cluster::new(&["192.0.2.0/28"]);
    let mut leader = leader.with_an_agent();
    store.create(Kind::Claim, object(TENANT, "older", json!({})));
    store.create(Kind::Claim, object(TENANT, "younger", json!({})));
    leader.watch(&store, Kind::Claim, 2);
    while let Some(job) = leader.next_job() {
        let outcome = match &*job.write.key.name {
            "older" => Outcome::Refused("a webhook says no".into()),
            _ => store.perform(&job.write),
        };
        leader.engine.finish(job, outcome, leader.now);
    }
    let phases: Vec<_> =
        store.all(Kind::Claim).map(|claim| claim["status"]["phase"].as_str()).collect();
    assert_eq!(phases, [None, Some("Bound")]);
}
