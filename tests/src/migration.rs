//! A Service that MetalLB serves is imported, switched to our agents, and switched back.

use std::env;
use std::net::SocketAddr;
use std::time::Duration;

use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use lodestone_api::address::{object_name, parse_networks};
use lodestone_api::{LOAD_BALANCER_CLASS, PublicIPClaim};
use serde_json::{Value, json};
use xtask::lab::Fabric;

use crate::fake_metallb::FakeMetalLb;
use crate::manifest::{HTTP, UDP_ECHO, load_balancer, toolbox};
use crate::{Family, Host, LossReport, Namespace, Probe, UdpStream, eventually, ingress};

/// The environment variable that names a directory of MetalLB's and Cilium's real CRDs, to install
/// instead of the schemaless ones below.
pub const REAL_CRDS_VARIABLE: &str = "LODESTONE_PEER_CRDS";
pub const WITH_METALLB: &str = "provisioners.builtIn={metallb}";

pub async fn install_crds(admin: &Namespace) {
    let crd = |(group, version, kind, scope): (&str, &str, &str, &str)| {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
        });
        json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {
                "group": group,
                "scope": scope,
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
            },
        })
    };
    let loose = [
        ("metallb.io", "v1beta1", "IPAddressPool", "Namespaced"),
        ("metallb.io", "v1beta1", "L2Advertisement", "Namespaced"),
        ("metallb.io", "v1beta1", "BGPAdvertisement", "Namespaced"),
        ("cilium.io", "v2", "CiliumLoadBalancerIPPool", "Cluster"),
    ];
    let (source, loose) = (
        env::var(REAL_CRDS_VARIABLE).unwrap_or("-".into()),
        loose.map(|one| crd(one).to_string()).concat(),
    );
    for verb in [&["apply", "--server-side"][..], &["wait", "--for=condition=Established"]] {
        let command = [verb, &["--filename", &source]].concat();
        eventually("the backends' CRDs are in force", async || {
            admin.feed_kubectl(&command, &loose).await
        })
        .await;
    }
}

/// Switches an address to Lodestone and back `rounds` times, and returns the packet loss of each
/// switch. The CRDs and the MetalLB provisioner must be installed.
pub async fn there_and_back(
    admin: &Namespace,
    fabric: Fabric,
    rounds: usize,
) -> Vec<[LossReport; 2]> {
    let (range, advertisement) = match fabric {
        Fabric::Bgp => ("198.19.200.0/29", "BGPAdvertisement"),
        _ => ("203.0.113.48/29", "L2Advertisement"),
    };
    // The imported classes are cluster-scoped, so each scenario's pool needs a unique name.
    let pool = admin.name().rsplit('-').next().unwrap_or_default().to_owned() + "-pool";
    let object = |kind, spec| {
        json!({
            "apiVersion": "metallb.io/v1beta1",
            "kind": kind,
            "metadata": {"name": pool},
            "spec": spec,
        })
    };
    let objects =
        [object("IPAddressPool", json!({"addresses": [range]})), object(advertisement, json!({}))];
    admin
        .feed_kubectl(&["create", "-f-"], &objects.map(|one| one.to_string()).concat())
        .await
        .unwrap();
    let client = Host::Client.address(Family::V4);
    let spec = json!({
        "ipFamilyPolicy": "SingleStack",
        "loadBalancerSourceRanges": [format!("{client}/32")],
    });
    admin.create(toolbox("web").on(Host::Node(1))).await;
    let before = admin.create(load_balancer("web").spec(spec)).await;
    let fake_metallb = FakeMetalLb::new(admin, fabric).expect("the fake MetalLB starts");

    let story = async {
        let address =
            ingress(&admin.until("web", "has an address", |web| !ingress(web).is_empty()).await)[0];
        let udp_stream =
            UdpStream::start(SocketAddr::new(address, UDP_ECHO), Duration::from_millis(2)).await;
        let pooled = async || {
            let spec = admin
                .kubectl(&["get", "ipaddresspool", &pool, "-ojsonpath={.spec}"])
                .await
                .unwrap();
            let spec: Value = serde_json::from_str(&spec).unwrap();
            assert_eq!(spec["autoAssign"], false);
            let entries = spec["addresses"].as_array().unwrap().iter().filter_map(Value::as_str);
            entries.flat_map(parse_networks).flatten().any(|network| network.contains(&address))
        };
        // Importing from a file of this namespace's objects leaves other scenarios' alone.
        let saved = admin
            .kubectl(&[
                "get",
                "ipaddresspools,l2advertisements,bgpadvertisements,services",
                "-oyaml",
            ])
            .await
            .unwrap();
        let import = async || {
            admin.publicip_on(Host::Control, "import metallb -f - --apply", &saved).await.success()
        };
        assert!(import().await.contains("publicipclaim/web created"));
        assert!(!import().await.contains("created"));
        assert_eq!(admin.until_ready("web").await, [address]);
        assert!(pooled().await && fake_metallb.announces(address));
        let live = admin.publicip("import metallb").await.success();
        assert!(live.contains(&object_name(address)), "{live}");
        let claim = admin.get::<PublicIPClaim>("web").await;

        let mut records = Vec::new();
        for _ in 0..rounds {
            let switch = async |class: String, is_ours: bool| {
                let mark = udp_stream.mark().await;
                admin.publicip(&format!("switch {address} --to {class}")).await.success();
                let page = Probe::from(Host::Client).page(address, HTTP).await.unwrap();
                // kube-proxy masquerades the client, so the pod sees its address only if we serve
                // it.
                assert_eq!(
                    [page.client == client, !fake_metallb.announces(address), !pooled().await],
                    [is_ours; 3]
                );

                let (now, service) =
                    (admin.get::<PublicIPClaim>("web").await, admin.get::<Service>("web").await);
                assert_eq!((now.uid(), now.spec.class_name), (claim.uid(), Some(class)));
                let mut wanted = before.spec.clone().unwrap();
                wanted.load_balancer_class = is_ours.then(|| LOAD_BALANCER_CLASS.into());
                assert_eq!(
                    (service.uid(), ingress(&service), service.spec),
                    (before.uid(), vec![address], Some(wanted))
                );
                udp_stream.since(mark).await
            };
            records.push([
                switch(format!("lodestone-{pool}"), true).await,
                switch(format!("metallb-{pool}"), false).await,
            ]);
        }
        assert_eq!(fake_metallb.ever_given(), [address]);

        admin.publicip("release web --yes").await.success();
        admin.publicip(&format!("release {address} --yes")).await.success();
        admin
            .kubectl(&[
                "delete",
                "publicipclass",
                &format!("lodestone-{pool}"),
                &format!("metallb-{pool}"),
            ])
            .await
            .unwrap();
        records
    };
    fake_metallb.run_during(story).await
}
