//! What a PublicIPPeer takes, and what it reports.

use k8s_openapi::api::core::v1::Secret;
use lodestone_api::{PeerSession, PublicIPPeer, SessionState};
use lodestone_tests::manifest::Manifest;
use lodestone_tests::{Class, Metrics, Scenario, until_routed};
use serde_json::{Value, json};
use xtask::lab::{NAMESPACE, bird};

use crate::{NODES, serve};

const PEER: &str = "rack1";

async fn until_ready_says(scenario: &Scenario, reason: &str, text: &str) -> PeerSession {
    let says_so = |peer: &PublicIPPeer| {
        let mut conditions = peer.status.iter().flat_map(|status| &status.conditions);
        conditions.any(|c| {
            c.observed_generation == peer.metadata.generation
                && c.reason == reason
                && c.message.contains(text)
        })
    };
    let peer = scenario.until(PEER, &format!("says {reason}: {text}"), says_so).await;
    peer.status.unwrap().sessions.remove(0)
}

#[tokio::test]
async fn status_tells_what_is_wrong_and_a_password_is_rotated() {
    let scenario = Scenario::exclusive().await;
    let web = serve(&scenario, &Class::routed(&scenario, &NODES[..1]).await, NODES[0]).await;
    let edit =
        async |spec: Value| scenario.patch::<PublicIPPeer>(PEER, json!({"spec": spec})).await;
    let has_routes = |peer: &PublicIPPeer| peer.status.iter().any(|s| s.sessions[0].routes == 2);
    scenario.until(PEER, "counts the routes", has_routes).await;
    let first = until_ready_says(&scenario, "Established", "").await;
    assert_eq!((&*first.node, &*first.bfd, first.since.is_some()), ("node1", "Up", true));
    assert_eq!(first.capabilities, ["IPv4", "IPv6", "GracefulRestart"]);

    // While the peer's Secret is missing, the session stays as it was.
    let (system, name) = (scenario.in_namespace(NAMESPACE), scenario.unique("md5"));
    edit(json!({"passwordSecretName": name})).await;
    let kept = until_ready_says(&scenario, "InvalidPeer", "has no Secret").await;
    assert_eq!((kept.state, kept.since), (SessionState::Established, first.since));

    let secret =
        |text| Manifest::<Secret>::new(&name).with(json!({"stringData": {"password": text}}));
    system.create(secret("mistyped-secret")).await;
    bird::set_password(Some((NODES[0], "right-secret"))).unwrap();
    let failed = until_ready_says(&scenario, "SessionDown", "password differs").await;
    assert_eq!(failed.last_error_reason, "PasswordRejected");
    let error = [("peer", PEER), ("reason", "PasswordRejected")];
    assert_eq!(Metrics::of(NODES[0]).await.sum("lodestone_bgp_last_error", &error), 1.0);
    until_routed(&web.addresses, &[]).await;
    scenario.until_condition("web", "Ready", false).await;

    system.update(secret("right-secret\n")).await;
    until_ready_says(&scenario, "Established", "").await;
    until_routed(&scenario.until_ready("web").await, &NODES[..1]).await;
    let logs =
        system.kubectl(&["logs", "--selector=app.kubernetes.io/component", "--tail=-1"]).await;
    let logs = logs.unwrap();
    assert!(logs.contains("password differs") && !logs.contains("-secret"), "{logs}");

    edit(json!({"peerASN": 64999})).await;
    until_ready_says(&scenario, "SessionDown", "is in AS 64500, not 64999").await;
    system.delete::<Secret>(&name).await;
}

#[tokio::test]
async fn the_schema_refuses_a_peer_that_cannot_work() {
    let scenario = Scenario::shared().await;
    let nowhere = json!({"matchLabels": {"lodestone.test/none": "true"}});
    let good = json!({
        "localASN": 4_200_000_000u32,
        "peerASN": 1,
        "peerAddress": "192.0.2.1",
        "nodeSelector": nowhere,
    });
    let peer = || Manifest::<PublicIPPeer>::new(&scenario.unique("peer")).spec(good.clone());
    for (mistake, complaint) in [
        (json!({"peerAddress": null}), "set peerAddress"),
        (json!({"multihop": true, "bfd": {}}), "neither bfd"),
        (json!({"peerASN": 0}), "peerASN"),
        (json!({"holdTimeSeconds": 2}), "holdTimeSeconds"),
    ] {
        let refusal = scenario.try_create(peer().spec(mistake)).await.unwrap_err().to_string();
        assert!(refusal.contains(complaint), "{refusal}");
    }
    let spec = scenario.create(peer()).await.spec;
    assert_eq!((spec.peer_port, spec.hold_time_seconds, spec.restart_time_seconds), (179, 30, 120));
    scenario.delete::<PublicIPPeer>(&scenario.unique("peer")).await;
}
