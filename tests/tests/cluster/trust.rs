//! Whom the controller streams to, and how its certificates change.

use anyhow::{Context, ensure};
use futures::stream;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use kube::ResourceExt;
use kube::api::ListParams;
use lodestone_proto::agent::Update;
use lodestone_proto::agent::controller_client::ControllerClient;
use lodestone_proto::discovery::{CA_BUNDLE, ENDPOINTS, SERVER_NAME};
use lodestone_tests::manifest::{claim, toolbox};
use lodestone_tests::{Host, Namespace, Scenario, eventually};
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tonic::transport::{Certificate, Channel, ClientTlsConfig};
use tonic::{Code, Request, Status, Streaming};
use xtask::lab::NAMESPACE;
use xtask::process::PATIENCE;

use crate::steps::{deploy, leader};

const AUDIENCE: &str = "--audience=lodestone";

async fn discovery(system: &Namespace, key: &str) -> String {
    system.get::<ConfigMap>("lodestone-discovery").await.data.unwrap()[key].clone()
}

async fn pods(system: &Namespace, component: &str) -> Vec<Pod> {
    let selector =
        ListParams::default().labels(&format!("app.kubernetes.io/component={component}"));
    let mut pods = system.api::<Pod>().list(&selector).await.unwrap().items;
    pods.retain(|pod| pod.metadata.deletion_timestamp.is_none());
    pods
}

fn endpoint(pod: &Pod) -> String {
    format!("{}:9743", pod.status.as_ref().unwrap().pod_ip.as_ref().unwrap())
}

async fn token(user: &Namespace, account: &str, pod: Option<&str>, flags: &[&str]) -> String {
    let bound = pod.iter().flat_map(|pod| ["--bound-object-kind=Pod", "--bound-object-name", pod]);
    let args = [&["create", "token", account], flags, &bound.collect::<Vec<_>>()].concat();
    user.kubectl(&args).await.unwrap().trim().into()
}

async fn agents_token(system: &Namespace, flags: &[&str]) -> String {
    token(system, "lodestone-agent", Some(&pods(system, "agent").await[0].name_any()), flags).await
}

/// Opens a stream from a node, as an agent would, and returns its first message.
fn sync(controller: &Pod, bundle: &str, token: &str) -> anyhow::Result<Result<Update, Code>> {
    with_stream(controller, bundle, token, async |mut updates| {
        Ok(updates.message().await?.unwrap())
    })
}

fn with_stream<T: Send>(
    controller: &Pod,
    bundle: &str,
    token: &str,
    read: impl AsyncFnOnce(Streaming<Update>) -> Result<T, Status> + Send,
) -> anyhow::Result<Result<T, Code>> {
    let exchange = async || {
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(bundle));
        let channel = Channel::from_shared(format!("https://{}", endpoint(controller)))?;
        let channel = channel.tls_config(tls.domain_name(SERVER_NAME))?.connect().await?;
        let mut request = Request::new(stream::pending());
        request.metadata_mut().insert("authorization", format!("Bearer {token}").trim().parse()?);
        let outcome =
            async { read(ControllerClient::new(channel).sync(request).await?.into_inner()).await };
        Ok(timeout(PATIENCE, outcome).await?.map_err(|status| status.code()))
    };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    Host::Node(1).within(move || runtime.enable_all().build()?.block_on(exchange()))?
}

/// Waits until the leader serves agents, and returns its pod and the standby's.
async fn replicas(system: &Namespace) -> (Pod, Pod) {
    let token = agents_token(system, &[AUDIENCE]).await;
    eventually("the leader sends an agent a snapshot", async || {
        let (name, epoch) = leader(system).await?;
        let mut replicas = pods(system, "controller").await;
        replicas.sort_by_key(|pod| pod.name_any() != name);
        let [leader, standby] = <[Pod; 2]>::try_from(replicas).ok().context("not two replicas")?;
        let update = sync(&leader, &discovery(system, CA_BUNDLE).await, &token)?;
        ensure!(update.as_ref().is_ok_and(|u| u.snapshot && u.epoch == epoch), "{update:?}");
        Ok((leader, standby))
    })
    .await
}

#[tokio::test]
async fn only_an_agents_own_token_opens_a_stream_and_only_to_the_leader() {
    let scenario = Scenario::shared().await;
    let system = scenario.in_namespace(NAMESPACE);
    // The tenant's account even has the agent's name.
    let tenant = scenario.tenant("lodestone-agent").await;
    tenant.create(toolbox("app").pod_spec(json!({"serviceAccountName": "lodestone-agent"}))).await;
    let pod = tenant.until_running("app").await.remove(0).name;
    let (leader, standby) = replicas(&system).await;
    let bundle = discovery(&system, CA_BUNDLE).await;

    for (token, refusal) in [
        (token(&tenant, "lodestone-agent", Some(&pod), &[AUDIENCE]).await, Code::PermissionDenied),
        (token(&system, "lodestone-agent", None, &[AUDIENCE]).await, Code::PermissionDenied),
        (agents_token(&system, &[]).await, Code::Unauthenticated),
        ("nonsense".into(), Code::Unauthenticated),
        (String::new(), Code::Unauthenticated),
    ] {
        assert_eq!(sync(&leader, &bundle, &token).unwrap(), Err(refusal));
    }
    let genuine = agents_token(&system, &[AUDIENCE]).await;
    assert_eq!(sync(&standby, &bundle, &genuine).unwrap(), Err(Code::Unavailable));

    let lists_all = |map: &ConfigMap| {
        let listed = &map.data.as_ref().unwrap()[ENDPOINTS];
        let has = |pod| listed.lines().any(|line| line == endpoint(pod));
        listed.starts_with("10.96.") && has(&leader) && has(&standby)
    };
    system.until("lodestone-discovery", "lists the ClusterIP, then both pods", lists_all).await;
}

#[tokio::test]
async fn an_agent_that_never_acknowledges_holds_up_no_one_and_is_cut_off() {
    let scenario = Scenario::shared().await;
    let system = scenario.in_namespace(NAMESPACE);
    let (leader, _) = replicas(&system).await;
    let bundle = discovery(&system, CA_BUNDLE).await;
    let token = agents_token(&system, &[AUDIENCE]).await;
    let (opened, is_open) = oneshot::channel();
    let hung = spawn_blocking(move || {
        with_stream(&leader, &bundle, &token, async |mut updates| {
            opened.send(()).unwrap();
            while let Some(update) = updates.message().await? {
                assert!(update.snapshot, "changes queue up for it");
            }
            Ok(())
        })
    });
    is_open.await.unwrap();

    scenario.create(claim("web")).await;
    deploy(&scenario, "web", "web").await;
    scenario.until_ready("web").await;
    assert_eq!(hung.await.unwrap().unwrap(), Err(Code::DeadlineExceeded));
}

#[tokio::test]
async fn an_old_certificate_authority_is_replaced_with_notice() {
    const DAY: i64 = 24 * 3600;
    let scenario = Scenario::exclusive().await;
    let system = scenario.in_namespace(NAMESPACE);
    let (leader, _) = replicas(&system).await;
    let token = agents_token(&system, &[AUDIENCE]).await;
    let old_bundle = discovery(&system, CA_BUNDLE).await;
    let secret = system.get::<Secret>("lodestone-ca").await.data.unwrap();
    let store = async |data| system.patch::<Secret>("lodestone-ca", json!({"data": data})).await;
    let age_by = async |days: i64| {
        let data = system.get::<Secret>("lodestone-ca").await.data.unwrap();
        let mut all: Vec<Value> = serde_json::from_slice(&data["generations.json"].0).unwrap();
        all.iter_mut()
            .for_each(|g| g["created"] = json!(g["created"].as_i64().unwrap() - days * DAY));
        store(json!({"generations.json": ByteString(json!(all).to_string().into())})).await;
    };

    age_by(181).await;
    let has_both =
        |map: &ConfigMap| map.data.as_ref().unwrap()[CA_BUNDLE].matches("BEGIN").count() == 2;
    system.until("lodestone-discovery", "has two authorities", has_both).await;
    let new_bundle = discovery(&system, CA_BUNDLE).await;
    assert!(sync(&leader, &old_bundle, &token).unwrap().is_ok());

    age_by(8).await;
    eventually("the new certificate is served", async || {
        ensure!(sync(&leader, &old_bundle, &token).is_err(), "the old one is");
        Ok(())
    })
    .await;
    assert!(sync(&leader, &new_bundle, &token).unwrap().is_ok());

    // Restore the old authority, because the lab's agents have not really had a week to learn the
    // new.
    store(json!(secret)).await;
    eventually("the old certificate is served again", async || sync(&leader, &old_bundle, &token))
        .await
        .unwrap();
}
