//! `kubectl publicip`: a tenant's verbs, and an admin's view of the traffic.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use lodestone_api::{PublicIPClaim, PublicIPPhase};
use lodestone_tests::manifest::{HTTP, TCP_ECHO, UDP_ECHO, load_balancer, toolbox};
use lodestone_tests::{
    Family, Guest, Host, Netns, Probe, Scenario, Server, UdpStream, eventually, unblock,
};
use serde_json::{Value, json};
use xtask::lab::NAMESPACE;
use xtask::plugin::COMPLETER;
use xtask::process::Run;

use crate::steps::*;

#[tokio::test]
async fn a_tenant_claims_attaches_moves_and_releases_and_each_step_is_on_record() {
    let scenario = Scenario::shared().await;
    let tenant = scenario.tenant("tenant").await;
    for name in ["blue", "green"] {
        tenant.create(toolbox(name)).await;
        tenant.create(load_balancer(name)).await;
    }
    assert!(tenant.publicip("claim lost --class absent").await.failure().contains("ClassNotFound"));
    let claim: PublicIPClaim =
        serde_json::from_value(tenant.publicip("claim web -o json").await.json()).unwrap();
    let address = claim.addresses()[0];
    assert_eq!(tenant.publicip("claim web").await.success(), format!("Claim web has {address}.\n"));

    // Each verb returns only once its result holds.
    let pod = async || Probe::from(Host::Client).page(address, HTTP).await.unwrap().pod;
    tenant.publicip("attach web blue").await.success();
    assert!(pod().await.starts_with("blue"));
    assert!(
        tenant
            .publicip("attach web svc/green")
            .await
            .failure()
            .contains("kubectl publicip move web service/green")
    );
    let mut open = Probe::from(Host::Client).connect(address, TCP_ECHO).await.unwrap();
    open.echo(1).await.unwrap();
    assert!(
        tenant
            .publicip(&format!("move {address} Service/green"))
            .await
            .success()
            .contains("detach web service/blue")
    );
    assert!(pod().await.starts_with("green"));
    open.echo(1).await.unwrap();

    let listed = tenant.publicip("list -o json").await.json();
    assert_eq!(
        (&listed["items"][1]["attachedTo"], &listed["classes"]),
        (&json!(["service/green"]), &json!([]))
    );
    let table = scenario.publicip("list -o wide").await.success();
    assert!(table.contains(&address.to_string()) && table.contains("FULL"), "{table}");
    assert!(tenant.publicip("explain web").await.success().contains("Only an admin"));
    let mut complete = Host::Control.command(COMPLETER);
    complete.args(["-n", scenario.name(), "explain", "w"]);
    assert_eq!(unblock(move || complete.read()).await.unwrap(), "web\n:4\n");

    tenant.publicip("detach web blue").await.success();
    assert!(
        tenant
            .publicip_on(Host::Control, "release web", "n\n")
            .await
            .failure()
            .contains("nothing was changed")
    );
    assert!(pod().await.starts_with("green"));
    tenant.publicip_on(Host::Control, "release web", " Yes\r\n").await.success();
    until_phase(&scenario, address, PublicIPPhase::Released).await;
    eventually("list shows it", async || {
        let table = scenario.publicip("list").await.success();
        ensure!(table.contains("Released"), "{table}");
        Ok(())
    })
    .await;
    scenario.publicip(&format!("release {address} --yes")).await.success();

    let wanted = [
        "bind",
        "attach Service/blue",
        "detach Service/blue",
        "attach Service/green",
        "detach Service/green",
        "release",
        "free",
    ];
    eventually("the log has the address's history", async || {
        let logs = ["logs", "--selector=app.kubernetes.io/component=controller", "--tail=-1"];
        let log = scenario.in_namespace(NAMESPACE).kubectl(&logs).await?;
        let mut records =
            log.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
        records.retain(|record| record["claim_uid"] == json!(claim.uid()));
        records.sort_by_key(|record| record["timestamp"].to_string());
        let describe = |record: &Value| {
            assert_eq!(
                (&record["namespace"], &record["address"]),
                (&json!(scenario.name()), &json!(address))
            );
            ["event", "workload"]
                .iter()
                .filter_map(|field| record[field].as_str())
                .collect::<Vec<_>>()
                .join(" ")
        };
        let events: Vec<_> = records.iter().map(describe).collect();
        ensure!(events == wanted, "it has {events:?}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn an_automatic_claim_is_kept() {
    let scenario = Scenario::shared().await;
    Pool::new(&scenario, 2, json!({"autoClaim": {"namespaceSelector": only(&scenario)}})).await;
    let tenant = scenario.tenant("tenant").await;
    tenant.create(load_balancer("site")).await;
    let addresses = tenant.until_bound("auto-site").await;
    assert!(tenant.publicip("release auto-site -y").await.failure().contains("is automatic"));

    tenant.publicip("keep service/site").await.success();
    tenant.delete::<Service>("site").await;
    let kept = tenant.until_condition("auto-site", "Attached", false).await;
    assert_eq!((kept.addresses(), kept.owner_references().len()), (addresses, 0));
}

#[tokio::test]
async fn an_admin_sees_who_used_a_public_port_and_how_busy_an_address_is() {
    let scenario = Scenario::shared().await;
    scenario.create(toolbox("gateway")).await;
    scenario.create(load_balancer("gateway")).await;
    let pod = scenario.until_running("gateway").await.remove(0);
    scenario.publicip("claim vpc --shared").await.success();
    scenario.publicip("attach vpc -l app=gateway --gateway").await.success();
    scenario.publicip("attach vpc service/gateway").await.success();
    let (address, guest, server) =
        (scenario.until_ready("vpc").await[0], Guest::behind(&pod), Server::outside());
    Netns::from(&pod).forward();

    let (_open, seen) = eventually("the guest calls out", async || {
        Probe::from(guest.netns()).impatient().connect_to_server(server.at(Family::V4)).await
    })
    .await;
    let flows =
        scenario.publicip(&format!("flows {address} --port {} -o json", seen.port())).await.json();
    let [flow] = &flows["items"].as_array().unwrap()[..] else { panic!("{flows}") };
    assert_eq!(
        (&flow["pod"], &flow["public"]),
        (&json!(format!("{}/{}", scenario.name(), pod.name)), &json!(seen))
    );
    assert!(flow["private"].as_str().unwrap().starts_with(Guest::ADDRESSES[0]), "{flow}");

    let _stream =
        UdpStream::start(SocketAddr::new(address, UDP_ECHO), Duration::from_millis(5)).await;
    let closed = Probe::from(Host::Client).udp(address, 1).unwrap();
    let knock = async {
        loop {
            closed.send(&[]).await.ok();
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let look = eventually("top shows traffic and drops", async || {
        let top = scenario.publicip("top -o json").await.json();
        let rates = ["inBytes", "outPackets", "droppedPackets"]
            .map(|field| top["items"][0][field].as_f64());
        ensure!(rates.iter().all(|rate| *rate > Some(0.0)), "it shows {top}");
        top["drops"]["unsolicited"].as_f64().context("no reason")
    });
    tokio::select! { () = knock => {}, _ = look => {} }
    assert!(
        scenario
            .publicip("flows vpc")
            .await
            .success()
            .contains(&Host::Client.address(Family::V4).to_string())
    );
    assert!(
        scenario.tenant("tenant").await.publicip("flows vpc").await.failure().contains("forbidden")
    );
}
