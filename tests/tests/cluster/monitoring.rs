//! The dashboard and the alerts, against a real Prometheus that scrapes the lab.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, TcpListener as StdListener};

use anyhow::{Result, ensure};
use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use lodestone_tests::manifest::{claim, identity, load_balancer, toolbox};
use lodestone_tests::{Daemon, Host, Lab, Netns, Probe, Scenario, eventually, unblock};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use xtask::lab::{Fabric, NAMESPACE, state_dir};
use xtask::process::Run;
use xtask::workspace;

use crate::steps::*;

#[tokio::test]
async fn every_query_of_the_dashboard_has_data_and_every_alert_its_metrics() {
    let scenario = Scenario::shared().await;
    scenario.create(claim("web").spec(json!({"sharing": "Shared"}))).await;
    scenario.create(claim("pending").class(&scenario.unique("absent"))).await;
    scenario.create(identity("web")).await;
    scenario.create(toolbox("web")).await;
    scenario.create(load_balancer("web").claiming("web")).await;
    let pod = scenario.until_running("web").await.remove(0);
    until_served(scenario.until_ready("web").await[0], &pod.name).await;

    let query = ["get", "pods", "-lapp.kubernetes.io/component=controller", "-ojsonpath={..podIP}"];
    let controllers = scenario.in_namespace(NAMESPACE).kubectl(&query).await.unwrap();
    let controllers =
        controllers.split(' ').map(|ip| ("controller", Host::Node(1), ip.parse().unwrap(), 9744));
    let agents =
        scenario.nodes().into_iter().map(|node| ("agent", node, Ipv4Addr::LOCALHOST.into(), 9745));
    let (mut relays, mut targets) = (JoinSet::new(), Vec::new());
    for (job, node, address, port) in controllers.chain(agents) {
        let relay = relay(node, address, port, &mut relays).await;
        targets.push(json!({
            "targets": [relay],
            "labels": {"job": format!("lodestone-{job}"), "node": node.to_string()},
        }));
    }
    let (dir, files) = (tempfile::tempdir().unwrap(), workspace::chart().join("files"));
    let configuration = json!({
        "global": {"scrape_interval": "1s"},
        "rule_files": [files.join("alerts.yaml")],
        "scrape_configs": [{"job_name": "lab", "static_configs": targets}],
    });
    fs::write(dir.path().join("prometheus.yml"), configuration.to_string()).unwrap();
    let address = StdListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut prometheus = Netns::from(Host::Control).command("prometheus");
    prometheus.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
    let _prometheus = Daemon::start(
        prometheus.current_dir(&dir).arg(format!("--web.listen-address={address}")),
        state_dir().join("prometheus.log"),
    )
    .unwrap();

    let elsewhere: &[_] = match Lab::attach().unwrap().options().fabric {
        Fabric::Bgp => &["lodestone_attracted"],
        _ => &["lodestone_bgp_up", "lodestone_bfd_up"],
    };
    let dashboard: Value =
        serde_json::from_slice(&fs::read(files.join("dashboard.json")).unwrap()).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let mut queries: BTreeSet<_> = targets
        .map(|target| target["expr"].as_str().unwrap().replace("$__rate_interval", "1m"))
        .collect();
    let alerts = fs::read_to_string(files.join("alerts.yaml")).unwrap();
    let words = alerts.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    queries.extend(words.filter(|word| word.starts_with("lodestone_")).map(String::from));
    assert!(queries.len() > 25);
    for query in
        queries.iter().filter(|query| !elsewhere.iter().any(|metric| query.contains(metric)))
    {
        eventually(&format!("{query} has data"), async || {
            let mut curl = Host::Control.command("curl");
            curl.args([
                "-sS",
                "--fail-with-body",
                "--data-urlencode",
                &format!("query={query}"),
                &format!("http://{address}/api/v1/query"),
            ]);
            let answer: Value = serde_json::from_str(&unblock(move || curl.read()).await?)?;
            ensure!(answer["data"]["result"][0].is_object(), "Prometheus answers {answer}");
            Ok(())
        })
        .await;
    }
}

/// Relays metrics that only a node can reach to a port on `control`, and returns that address.
async fn relay(
    node: Host,
    address: IpAddr,
    port: u16,
    tasks: &mut JoinSet<std::io::Result<()>>,
) -> String {
    let scrape = async move || {
        let text: Result<String> = Probe::from(node).get(address, port, "/metrics").await;
        ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0")], text.unwrap_or_default())
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let own = listener.local_addr().unwrap().to_string();
    tasks.spawn(axum::serve(listener, Router::new().route("/metrics", get(scrape))).into_future());
    own
}
