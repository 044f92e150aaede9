//! The cloud providers' parts of the scenario in `backends`. moto plays AWS, and a small server
//! that follows the reference of `compute.addresses.list` plays GCP. Both run on the host
//! `control`.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::routing::{get, post};
use k8s_openapi::api::core::v1::Secret;
use lodestone_api::address::object_name;
use lodestone_api::condition::{BOUND, READY};
use lodestone_api::{PublicIP, PublicIPClaim, PublicIPClass, PublicIPPhase};
use lodestone_tests::manifest::{Manifest, claim};
use lodestone_tests::{Daemon, Family, Host, Namespace, Scenario, eventually, unblock};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use xtask::lab::{NAMESPACE, state_dir};
use xtask::process::{Run, command};
use xtask::workspace;

use crate::backends::{single_stack, until_pinned};
use crate::steps::*;

const MOTO_PORT: u16 = 5055;
const TOKEN: &str = "issued-by-the-test";

pub struct Clouds {
    moto: Mutex<Option<Daemon>>,
    gcp: Arc<Mutex<Gcp>>,
    gcp_url: String,
    secret: String,
    _server: JoinSet<std::io::Result<()>>,
}

#[derive(Default)]
struct Gcp {
    addresses: BTreeMap<&'static str, &'static str>,
    refusal: Option<StatusCode>,
}

fn moto_url() -> String {
    format!("http://{}:{MOTO_PORT}", Host::Control.address(Family::V4))
}

impl Clouds {
    pub async fn start(scenario: &Scenario) -> Self {
        let (own, gcp) = (Host::Control.address(Family::V4), Arc::default());
        let mut moto = Host::Control.command(workspace::check_tool("moto_server"));
        moto.args(["-H", &own.to_string(), "-p", &MOTO_PORT.to_string()])
            .env("AWS_EC2_METADATA_DISABLED", "true");
        moto.env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false");
        let moto = Some(Daemon::start(&mut moto, state_dir().join("moto.log")).unwrap());

        let issue = async || {
            json!({"access_token": TOKEN, "expires_in": 3600, "token_type": "Bearer"}).to_string()
        };
        let routes = Router::new()
            .route("/token", post(issue))
            .route("/compute/v1/projects/shop/regions/{region}/addresses", get(list_addresses))
            .with_state(Arc::clone(&gcp));
        let (listener, mut server) = (TcpListener::bind((own, 0)).await.unwrap(), JoinSet::new());
        let gcp_url = format!("http://{}", listener.local_addr().unwrap());
        server.spawn(axum::serve(listener, routes).into_future());

        let key = command("openssl").args(["genpkey", "-algorithm", "RSA"]).read().unwrap();
        let account = json!({
            "type": "service_account",
            "client_email": "test@shop.example",
            "private_key": key,
        });
        let secret = scenario.unique("gcp");
        let manifest = Manifest::<Secret>::new(&secret)
            .with(json!({"stringData": {"key.json": account.to_string()}}));
        scenario.in_namespace(NAMESPACE).create(manifest).await;
        Self { moto: moto.into(), gcp, gcp_url, secret, _server: server }
    }

    pub fn chart_values(&self) -> String {
        let variables = [
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
            ("NO_GCE_CHECK", "true".into()),
            ("AWS_ACCESS_KEY_ID", "test".into()),
            ("AWS_SECRET_ACCESS_KEY", "test".into()),
            ("AWS_ENDPOINT_URL_EC2", moto_url()),
            ("GOOGLE_APPLICATION_CREDENTIALS", "/gcp/key.json".into()),
            ("CLOUDSDK_AUTH_TOKEN_HOST", format!("{}/token", self.gcp_url)),
            ("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE", format!("{}/compute/v1/", self.gcp_url)),
        ];
        let env = variables.map(|(name, value): (_, String)| json!({"name": name, "value": value}));
        let values = json!({"provisioners": {
            "env": env,
            "volumes": [{"name": "gcp", "secret": {"secretName": self.secret}}],
            "volumeMounts": [{"name": "gcp", "mountPath": "/gcp"}],
        }});
        values.to_string()
    }

    pub async fn aws_adopts_elastic_ips(&self, scenario: &Scenario) {
        let (tenant, class) = (scenario.another_namespace("aws").await, scenario.unique("aws"));
        let address: IpAddr = "192.0.2.71".parse().unwrap();
        let id =
            ec2(&format!("AllocateAddress&Domain=vpc&Address={address}"), "allocationId").await;
        conforms(
            scenario,
            "aws",
            &[
                "--option=region=us-east-1",
                "--option=subnet=subnet-1",
                &format!("--existing={id}={address}"),
            ],
        )
        .await;

        let options = json!({"region": "us-east-1", "subnet": "subnet-1"});
        scenario.create(cloud_class(&class, "aws", options)).await;
        tenant.create(claim("web").class(&class)).await;
        until_refused(&tenant, "web", "Exhausted").await;
        adopt(scenario, &class, address, &id).await;
        assert_eq!(tenant.until_bound("web").await, [address]);
        single_stack(&tenant, "web").await;
        until_pinned(
            &tenant,
            "web",
            "service.beta.kubernetes.io/aws-load-balancer-eip-allocations",
            Some(&id),
        )
        .await;

        let hostname =
            r#"{"status": {"loadBalancer": {"ingress": [{"hostname": "nlb.example"}]}}}"#;
        tenant
            .kubectl(&[
                "patch",
                "service/web",
                "--subresource=status",
                "--type=merge",
                "-p",
                hostname,
            ])
            .await
            .unwrap();
        until_reason(&tenant, "web", READY, "AwaitingBackend").await;
        let link = ec2(
            &format!(
                "CreateNetworkInterface&SubnetId={}",
                ec2("DescribeSubnets", "subnetId").await
            ),
            "networkInterfaceId",
        )
        .await;
        ec2(
            &format!("AssociateAddress&AllocationId={id}&NetworkInterfaceId={link}"),
            "associationId",
        )
        .await;
        look_again(scenario, &class, "subnet", "subnet-2").await;
        tenant.until_ready("web").await;

        // Deleting a PublicIP leaves the address allocated at its provider.
        let spare: IpAddr = "192.0.2.72".parse().unwrap();
        let spare_id =
            ec2(&format!("AllocateAddress&Domain=vpc&Address={spare}"), "allocationId").await;
        adopt(scenario, &class, spare, &spare_id).await;
        scenario.delete::<PublicIP>(&object_name(spare)).await;
        assert_eq!(
            ec2(&format!("DescribeAddresses&AllocationId.1={spare_id}"), "publicIp").await,
            spare.to_string()
        );
        adopt(scenario, &class, spare, &spare_id).await;
        ec2(&format!("ReleaseAddress&AllocationId={spare_id}"), "requestId").await;
        look_again(scenario, &class, "subnet", "subnet-3").await;
        until_phase(scenario, spare, PublicIPPhase::Lost).await;

        self.moto.lock().unwrap().take();
        look_again(scenario, &class, "subnet", "subnet-4").await;
        until_failing(scenario, &class, "does not answer").await;
        assert!(tenant.get::<PublicIPClaim>("web").await.is(READY));
    }

    pub async fn gcp_adopts_static_addresses(&self, scenario: &Scenario) {
        let (tenant, class) = (scenario.another_namespace("gcp").await, scenario.unique("gcp"));
        let address: IpAddr = "192.0.2.83".parse().unwrap();
        self.gcp.lock().unwrap().addresses =
            [("a", "192.0.2.81"), ("b", "192.0.2.82"), ("web", "192.0.2.83")].into();
        conforms(
            scenario,
            "gcp",
            &["--option=project=shop", "--option=region=one", "--existing=web=192.0.2.83"],
        )
        .await;

        scenario
            .create(cloud_class(&class, "gcp", json!({"project": "shop", "region": "one"})))
            .await;
        adopt(scenario, &class, address, "web").await;
        tenant.create(claim("web").class(&class)).await;
        single_stack(&tenant, "web").await;
        until_pinned(&tenant, "web", "networking.gke.io/load-balancer-ip-addresses", Some("web"))
            .await;
        write_ingress(&tenant, "web", &[address]).await;
        assert_eq!(tenant.until_ready("web").await, [address]);

        for refusal in [StatusCode::TOO_MANY_REQUESTS, StatusCode::FORBIDDEN, StatusCode::NOT_FOUND]
        {
            self.gcp.lock().unwrap().refusal = Some(refusal);
            look_again(scenario, &class, "region", refusal.as_str()).await;
            until_failing(scenario, &class, refusal.as_str()).await;
            assert_eq!(
                scenario.get::<PublicIP>(&object_name(address)).await.phase(),
                PublicIPPhase::Bound
            );
        }
        *self.gcp.lock().unwrap() = Gcp::default();
        look_again(scenario, &class, "region", "two").await;
        until_phase(scenario, address, PublicIPPhase::Lost).await;
        until_reason(&tenant, "web", BOUND, "Lost").await;

        self.gcp.lock().unwrap().addresses.insert("web", "192.0.2.83");
        look_again(scenario, &class, "region", "three").await;
        assert_eq!(tenant.until_ready("web").await, [address]);
    }
}

/// Lists one address on each page. A refusal comes on the second page, so the provisioner must not
/// take the incomplete first page as proof that an address is gone.
async fn list_addresses(
    State(gcp): State<Arc<Mutex<Gcp>>>,
    headers: HeaderMap,
    uri: Uri,
) -> (StatusCode, String) {
    let gcp = gcp.lock().unwrap();
    let page = uri
        .query()
        .map_or(0, |query| query.strip_prefix("pageToken=%2B%3D").unwrap().parse().unwrap());
    let is_known =
        headers.get("authorization").is_some_and(|value| *value == format!("Bearer {TOKEN}"));
    if let Some(code) =
        gcp.refusal.filter(|_| page > 0).or((!is_known).then_some(StatusCode::UNAUTHORIZED))
    {
        return (code, json!({"error": {"code": code.as_u16(), "message": "No."}}).to_string());
    }
    let mut list = json!({"kind": "compute#addressList"});
    if let Some((name, address)) = gcp.addresses.iter().nth(page) {
        list["items"] = json!([{"kind": "compute#address", "name": name, "address": address, "status": "RESERVED"}]);
    }
    if page + 1 < gcp.addresses.len() {
        list["nextPageToken"] = format!("+={}", page + 1).into();
    }
    (StatusCode::OK, list.to_string())
}

/// Calls moto's EC2 API, and returns the text of the first `element` in the response.
async fn ec2(action: &str, element: &str) -> String {
    // moto picks the service by the signature's scope, and does not verify the signature.
    let scope =
        "Authorization: AWS4-HMAC-SHA256 Credential=test/20200101/us-east-1/ec2/aws4_request";
    let form = format!("Version=2016-11-15&Action={action}");
    let answer = eventually(&format!("moto takes {action}"), async || {
        let mut curl = Host::Control.command("curl");
        curl.args(["-sS", "--fail-with-body", "-H", scope, "-d", &form, &moto_url()]);
        unblock(move || curl.read()).await
    })
    .await;
    let value =
        answer.split(&format!("<{element}>")).nth(1).and_then(|rest| rest.split('<').next());
    value.unwrap_or_else(|| panic!("no {element} in {answer}")).into()
}

fn cloud_class(name: &str, cloud: &str, options: Value) -> Manifest<PublicIPClass> {
    Manifest::new(name).spec(
        json!({"provisioner": format!("{cloud}.cozystack.io"), "parameters": {"options": options}}),
    )
}

async fn adopt(admin: &Namespace, class: &str, address: IpAddr, id: &str) {
    let spec =
        json!({"className": class, "address": address, "source": {"providerRef": {"id": id}}});
    admin.create(Manifest::<PublicIP>::new(&object_name(address)).spec(spec)).await;
}

/// Edits the class, which makes the controller query the provider without waiting for its timer.
async fn look_again(admin: &Namespace, class: &str, option: &str, value: &str) {
    admin
        .patch::<PublicIPClass>(
            class,
            json!({"spec": {"parameters": {"options": {option: value}}}}),
        )
        .await;
}

async fn until_failing(admin: &Namespace, class: &str, text: &str) {
    let says = |class: &PublicIPClass| {
        class
            .condition(READY)
            .is_some_and(|c| c.reason == "ProvisionerFailed" && c.message.contains(text))
    };
    admin.until(class, &format!("says {text:?}"), says).await;
}

async fn conforms(admin: &Namespace, cloud: &str, arguments: &[&str]) {
    let socket = format!("/run/provisioners/{cloud}.cozystack.io.sock");
    let check = [
        "exec",
        "deployment/lodestone-controller",
        "-c",
        cloud,
        "--",
        "/lodestone-provisioner",
        "check",
        &socket,
    ];
    // The Deployment's old pod may still be there.
    eventually(&format!("{cloud} conforms"), async || {
        admin.in_namespace(NAMESPACE).kubectl(&[&check, arguments].concat()).await
    })
    .await;
}
