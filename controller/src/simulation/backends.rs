//! Tests of classes that other backends serve. Each test supplies the provisioner's answers.

use lodestone_api::{ALSO_IN_CLASS_ANNOTATION, CLAIM_ANNOTATION, SWITCHING_ANNOTATION};
use lodestone_proto::provisioner::{PinRule, Reservation};
use serde_json::{Value, json};

use super::cluster::{Cluster, name};
use super::objects::*;
use crate::object::Kind;
use crate::view::{ProvisionerError, ProvisionerState};

const IP: &str = "192.0.2.4";

fn answer(cluster: &mut Cluster, edit: impl FnOnce(&mut ProvisionerState)) {
    let class_uid = cluster.get(Kind::Class, "other")["metadata"]["uid"].as_str().map(String::from);
    let pin = PinRule {
        annotations: [("pin".into(), "{addresses}".into())].into(),
        rival_annotations: vec!["old-pin".into()],
        ..PinRule::default()
    };
    let mut backend = ProvisionerState {
        class_uid,
        allocates: true,
        pin: Some(pin),
        ..ProvisionerState::default()
    };
    edit(&mut backend);
    cluster.leader.engine.hear_provisioner(&"other".into(), backend);
    cluster.settle();
}

fn with_class(addresses: &[&str]) -> Cluster {
    let mut cluster = Cluster::new(&["203.0.113.128/25"]);
    cluster.create(
        Kind::Class,
        with(class("other", addresses), json!({"spec": {"provisioner": "example.com"}})),
    );
    cluster
}

fn served() -> Cluster {
    let mut cluster = with_class(&["192.0.2.4/30"]);
    answer(&mut cluster, |_| {});
    assert_eq!(cluster.claim_in(TENANT, "web", json!({"className": "other"})), IP);
    cluster.workload("blue", "web", "10.1.0.1", "node2");
    assert_eq!(cluster.reason("web", "Ready"), "AwaitingBackend");
    cluster.patch(
        Kind::Service,
        "blue",
        json!({"status": {"loadBalancer": {"ingress": [{"ip": IP}]}}}),
    );
    assert_eq!(cluster.reason("web", "Ready"), "Serving");
    cluster
}

fn annotated(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

fn phase(cluster: &Cluster) -> &Value {
    &cluster.get(Kind::PublicIP, &name(IP))["status"]["phase"]
}

#[test]
fn a_pin_replaces_other_ways_to_ask_and_goes_with_the_backends_report() {
    let mut cluster = served();
    assert_eq!((phase(&cluster), cluster.leader.streamed.len()), (&json!("Bound"), 0));
    cluster.patch(
        Kind::Service,
        "blue",
        with(
            annotated(json!({"old-pin": "x", "pin": "y"})),
            json!({"spec": {"loadBalancerIP": IP}}),
        ),
    );
    let service = cluster.get(Kind::Service, "blue");
    assert_eq!(service["metadata"]["annotations"], json!({CLAIM_ANNOTATION: "web", "pin": IP}));
    assert!(service["spec"]["loadBalancerIP"].is_null());

    // The record in the Service's status is enough to remove the pin, even with no provisioner.
    cluster.replace_leader();
    cluster.patch(Kind::Service, "blue", annotated(json!({CLAIM_ANNOTATION: null})));
    let service = cluster.get(Kind::Service, "blue");
    assert_eq!(service["metadata"]["annotations"], json!({}));
    assert_eq!(service["status"], json!({"loadBalancer": {}}));
}

#[test]
fn a_new_leader_changes_nothing_before_or_after_the_provisioner_answers() {
    let mut cluster = served();
    cluster.assert_survives_a_new_leader();
    let version = cluster.store.version;
    answer(&mut cluster, |_| {});
    assert_eq!(cluster.store.version, version);
}

#[test]
fn a_dual_stack_service_cannot_draw_an_unclaimed_address_from_the_pool() {
    let mut cluster = served();
    cluster.patch(Kind::Class, "other", class("other", &["192.0.2.4/30", "2001:db8::/120"]));
    cluster.patch(Kind::Service, "blue", json!({"spec": {"ipFamilies": ["IPv4", "IPv6"]}}));
    assert_eq!(cluster.reason("web", "Ready"), "FamilyMismatch");
    assert!(cluster.get(Kind::Service, "blue")["metadata"]["annotations"]["pin"].is_null());
}

#[test]
fn a_switch_announces_first_then_fences_and_never_drops_the_pin_or_the_pods() {
    let mut cluster = served();
    let pooled = |cluster: &mut Cluster| {
        cluster.leader.engine.take_requests()["other"].clone().unwrap().class
    };
    cluster.patch(Kind::Service, "blue", annotated(json!({SWITCHING_ANNOTATION: "{}"})));
    let shared = with(
        annotated(json!({ALSO_IN_CLASS_ANNOTATION: "other"})),
        json!({"spec": {"className": "public"}}),
    );
    cluster.patch(Kind::PublicIP, &name(IP), shared);
    cluster.report("node1", vec![link("eth0", "192.0.2.11/24", "192.0.2.254")]);
    assert_eq!(cluster.get(Kind::Claim, "web")["spec"]["className"], "public");
    let before = pooled(&mut cluster);
    assert_eq!(
        (before.cidrs, cluster.endpoints(IP)),
        (vec!["192.0.2.4/30".into()], vec!["80 10.1.0.1".into()])
    );

    cluster.leader.sent.clear();
    cluster.patch(Kind::PublicIP, &name(IP), annotated(json!({ALSO_IN_CLASS_ANNOTATION: null})));
    let after = pooled(&mut cluster);
    assert_eq!(
        (after.cidrs, after.ranges),
        (vec!["192.0.2.5/32".into(), "192.0.2.6/31".into()], before.ranges)
    );
    cluster.patch(
        Kind::Service,
        "blue",
        json!({"spec": {"type": "NodePort"}, "status": {"loadBalancer": null}}),
    );
    assert_eq!(cluster.get(Kind::Service, "blue")["metadata"]["annotations"]["pin"], IP);
    cluster.patch(Kind::Service, "blue", json!({
        "spec": {"type": "LoadBalancer", "loadBalancerClass": lodestone_api::LOAD_BALANCER_CLASS},
    }));
    cluster.patch(Kind::Service, "blue", annotated(json!({SWITCHING_ANNOTATION: null})));
    let service = cluster.get(Kind::Service, "blue");
    assert!(service["metadata"]["annotations"]["pin"].is_null());
    assert_eq!(
        service["status"]["loadBalancer"]["ingress"],
        json!([{"ip": IP, "ipMode": "Proxy"}])
    );
    assert_eq!(cluster.leader.sent, [], "agents were told of a change");
}

#[test]
fn an_adopted_address_is_handed_out_once_confirmed_and_lost_only_on_its_providers_word() {
    let mut cluster = with_class(&[]);
    let says = |reservation: Option<&'static str>, error| {
        move |backend: &mut ProvisionerState| {
            let held =
                reservation.map(|address| Reservation { address: address.into(), in_use: false });
            (backend.allocates, backend.reservations, backend.error) =
                (false, [("id".into(), held)].into(), error);
        }
    };
    answer(&mut cluster, |backend| backend.allocates = false);
    let source = json!({"spec": {"className": "other", "source": {"providerRef": {"id": "id"}}}});
    cluster.create(Kind::PublicIP, with(public_ip(IP, Value::Null), source));
    assert_eq!(cluster.claim_in(TENANT, "web", json!({"className": "other"})), "Exhausted");
    answer(&mut cluster, says(Some(IP), None));
    assert_eq!(cluster.outcome("web"), IP);

    answer(&mut cluster, says(Some(IP), Some(ProvisionerError::Failed("throttled".into()))));
    assert_eq!(phase(&cluster), "Bound");
    for gone in [None, Some("192.0.2.9")] {
        answer(&mut cluster, says(gone, None));
        assert_eq!((phase(&cluster), cluster.reason("web", "Bound")), (&json!("Lost"), "Lost"));
        cluster.assert_survives_a_new_leader();
    }
    answer(&mut cluster, says(Some(IP), None));
    assert_eq!((phase(&cluster), cluster.reason("web", "Bound")), (&json!("Bound"), "Bound"));
}
