//! Other backends, with their provisioners beside the controller as the chart runs them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::ensure;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use lodestone_api::condition::{BOUND, READY};
use lodestone_api::{CLASS_LABEL, PublicIPClass, PublicIPPhase};
use lodestone_proto::provisioner::provisioner_server::{Provisioner, ProvisionerServer};
use lodestone_proto::provisioner::{
    AdoptRequest, Adoption, Allocation, Capability, Class, Info, InfoRequest, PinRule,
};
use lodestone_tests::manifest::{identity, load_balancer, toolbox};
use lodestone_tests::{Namespace, Scenario, eventually, migration};
use serde_json::{Value, json};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};
use xtask::lab::Fabric;

use crate::clouds::Clouds;
use crate::steps::*;

const METALLB_PIN: &str = "metallb.io/loadBalancerIPs";

/// All backends share one scenario, because each change of the chart's values is slow.
#[tokio::test]
async fn every_backend_keeps_its_part_of_the_contract() {
    let scenario = Scenario::exclusive().await;
    let clouds = Clouds::start(&scenario).await;
    migration::install_crds(&scenario).await;
    let built_in = "provisioners.builtIn={metallb,cilium,kube-vip,aws,gcp}";
    scenario.helm_upgrade(&[built_in, "controller.replicas=1", &clouds.chart_values()]).await;
    let migrating = scenario.another_namespace("moving").await;
    tokio::join!(
        metallb_has_one_pool_and_is_pinned(&scenario),
        cilium_selects_a_label_that_tenants_cannot_set(&scenario),
        a_provisioner_that_hangs_or_cannot_pin_holds_up_no_other(&scenario),
        clouds.aws_adopts_elastic_ips(&scenario),
        clouds.gcp_adopts_static_addresses(&scenario),
        migration::there_and_back(&migrating, Fabric::L2, 1),
    );
}

async fn metallb_has_one_pool_and_is_pinned(scenario: &Scenario) {
    let home = scenario.another_namespace("metallb").await;
    let parameters = json!({
        "options": {"namespace": home.name()},
        "nodeSelector": {"matchLabels": {"edge": "yes"}},
    });
    let pool = Pool::new(
        scenario,
        3,
        json!({"provisioner": "metallb.cozystack.io", "parameters": parameters}),
    )
    .await;
    let (name, tenant) = (format!("lodestone-{}", pool.name), home.tenant("tenant").await);
    let address = pool.bind(&tenant, "web").await;
    let cidrs = [format!("{}/32", pool.address(1)), format!("{}/31", pool.address(2))];
    let wanted = json!({"addresses": cidrs, "autoAssign": false});
    until_spec(&home, "ipaddresspool", &name, &wanted).await;
    let nodes =
        json!({"ipAddressPools": [name], "nodeSelectors": [{"matchLabels": {"edge": "yes"}}]});
    until_spec(&home, "l2advertisement", &name, &nodes).await;

    single_stack(&tenant, "web").await;
    until_pinned(&tenant, "web", METALLB_PIN, Some(&address.to_string())).await;
    until_reason(&tenant, "web", READY, "AwaitingBackend").await;
    write_ingress(&home, "web", &[address]).await;
    tenant.until_ready("web").await;
    until_phase(scenario, address, PublicIPPhase::Bound).await;

    // Drift is repaired, in the pool and on the Service.
    let drift = r#"{"spec": {"autoAssign": true, "serviceAllocation": {"priority": 1}}}"#;
    home.kubectl(&["patch", "ipaddresspool", &name, "--type=merge", "-p", drift]).await.unwrap();
    tenant.patch::<Service>("web", json!({"metadata": {"annotations": {METALLB_PIN: null}}})).await;
    until_pinned(&tenant, "web", METALLB_PIN, Some(&address.to_string())).await;
    let repaired = until_spec(&home, "ipaddresspool", &name, &wanted).await;
    assert!(repaired["serviceAllocation"].is_null(), "{repaired}");

    pool.edit(
        scenario,
        json!({"parameters": {"bgp": {"communities": ["no-export", "1:2:3"], "localPref": 7}}}),
    )
    .await;
    let attributes = json!({"communities": ["65535:65281", "large:1:2:3"], "localPref": 7});
    until_spec(&home, "bgpadvertisement", &name, &attributes).await;
    assert_eq!(home.kubectl(&["get", "l2advertisements", "-oname"]).await.unwrap(), "");

    annotate(&tenant, "web", None).await;
    until_pinned(&tenant, "web", METALLB_PIN, None).await;
    until_ingress(&tenant, "web", &[]).await;
    tenant.create(identity("web")).await;
    until_reason(&tenant, "web", READY, "NoDatapath").await;
}

async fn cilium_selects_a_label_that_tenants_cannot_set(scenario: &Scenario) {
    let tenant = scenario.another_namespace("cilium").await.tenant("tenant").await;
    let pool = Pool::new(scenario, 4, json!({"provisioner": "cilium.cozystack.io"})).await;
    tenant.create(pool.claim("web").spec(json!({"sharing": "Shared"}))).await;
    let address = tenant.until_bound("web").await[0];
    let wanted = json!({
        "blocks": [{"start": pool.address(1), "stop": pool.address(4)}],
        "serviceSelector": {"matchLabels": {CLASS_LABEL: pool.name}},
    });
    until_spec(scenario, "ciliumloadbalancerippool", &format!("lodestone-{}", pool.name), &wanted)
        .await;

    let spec =
        json!({"ipFamilyPolicy": "SingleStack", "loadBalancerClass": "io.cilium/l2-announcer"});
    tenant.create(load_balancer("web").spec(spec).claiming("web")).await;
    let service =
        until_pinned(&tenant, "web", "lbipam.cilium.io/ips", Some(&address.to_string())).await;
    assert_eq!(service.labels()[CLASS_LABEL], pool.name);
    assert_eq!(
        service.annotations()["lbipam.cilium.io/sharing-key"],
        format!("{}/web", tenant.name())
    );
    let refusal = tenant.try_create(load_balancer("thief").labelled(CLASS_LABEL, &pool.name)).await;
    assert!(refusal.unwrap_err().to_string().contains("remove the label"));

    annotate(&tenant, "web", None).await;
    assert!(
        !until_pinned(&tenant, "web", "lbipam.cilium.io/ips", None)
            .await
            .labels()
            .contains_key(CLASS_LABEL)
    );
}

async fn a_provisioner_that_hangs_or_cannot_pin_holds_up_no_other(scenario: &Scenario) {
    let tenant = scenario.another_namespace("odd").await;
    let _never_accepted = listen("hangs.example.com").await;
    let incoming = UnixListenerStream::new(listen("no-pin.example.com").await);
    let server = tonic::transport::Server::builder()
        .serve_with_incoming(ProvisionerServer::new(CannotPin), incoming);
    let story = async {
        let hanging = Pool::new(scenario, 2, json!({"provisioner": "hangs.example.com"})).await;
        tenant.create(hanging.claim("stuck")).await;
        let unpinned = Pool::new(scenario, 2, json!({"provisioner": "no-pin.example.com"})).await;
        tenant.create(unpinned.claim("refused")).await;
        let working = Pool::new(scenario, 2, json!({"provisioner": "kube-vip.cozystack.io"})).await;
        let address = working.bind(&tenant, "web").await;
        single_stack(&tenant, "web").await;
        until_pinned(&tenant, "web", "kube-vip.io/loadbalancerIPs", Some(&address.to_string()))
            .await;

        until_refused(&tenant, "refused", "CannotPin").await;
        let class = scenario
            .until(&unpinned.name, "has a status", |class: &PublicIPClass| class.status.is_some())
            .await;
        assert_eq!(class.status.unwrap().ipv4.unwrap().free, "2");
        until_reason(&tenant, "stuck", BOUND, "ProvisionerFailed").await;
    };
    tokio::select! { end = server => panic!("{end:?}"), () = story => {} }
}

/// Listens on a socket in the directory that the controller shares with its provisioners.
async fn listen(provisioner: &str) -> UnixListener {
    let controller = eventually("one controller runs", async || {
        let is_one = |process: &PathBuf| {
            fs::read(process.join("cmdline"))
                .is_ok_and(|line| line.starts_with(b"/lodestone-controller\0"))
        };
        let mut all: Vec<_> =
            fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).filter(is_one).collect();
        ensure!(all.len() == 1, "there are {all:?}");
        Ok(all.remove(0))
    });
    let socket = controller.await.join(format!("root/run/provisioners/{provisioner}.sock"));
    let listener = UnixListener::bind(&socket).unwrap();
    fs::set_permissions(socket, fs::Permissions::from_mode(0o666)).unwrap();
    listener
}

struct CannotPin;

#[tonic::async_trait]
impl Provisioner for CannotPin {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<Info>, Status> {
        Ok(Response::new(Info {
            name: "no-pin.example.com".into(),
            capabilities: vec![Capability::Allocate.into()],
        }))
    }

    async fn allocate(&self, _: Request<Class>) -> Result<Response<Allocation>, Status> {
        panic!("it must not be asked to allocate")
    }

    async fn adopt(&self, _: Request<AdoptRequest>) -> Result<Response<Adoption>, Status> {
        Err(Status::unimplemented(""))
    }

    async fn pin(&self, _: Request<Class>) -> Result<Response<PinRule>, Status> {
        Err(Status::unimplemented(""))
    }
}

/// Creates a pod, and an IPv4 Service that names the claim of the same name.
pub async fn single_stack(user: &Namespace, name: &str) {
    user.create(toolbox(name)).await;
    user.create(load_balancer(name).spec(json!({"ipFamilyPolicy": "SingleStack"})).claiming(name))
        .await;
}

pub async fn until_pinned(
    user: &Namespace,
    service: &str,
    key: &str,
    value: Option<&str>,
) -> Service {
    let has_it = |service: &Service| service.annotations().get(key).map(String::as_str) == value;
    user.until(service, &format!("has {key}={value:?}"), has_it).await
}

/// Waits until the spec has these fields, and returns all of it.
async fn until_spec(admin: &Namespace, kind: &str, name: &str, wanted: &Value) -> Value {
    eventually(&format!("{kind} {name} has {wanted}"), async || {
        let spec: Value = serde_json::from_str(
            &admin.kubectl(&["get", kind, name, "-ojsonpath={.spec}"]).await?,
        )?;
        ensure!(
            wanted.as_object().unwrap().iter().all(|(field, value)| spec[field] == *value),
            "it has {spec}"
        );
        Ok(spec)
    })
    .await
}
