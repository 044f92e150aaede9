//! The paths on which a pod's packets could lose their identity on the way to the wire. `cargo
//! xtask test` runs these scenarios in a lab for each CNI.

use std::net::{IpAddr, SocketAddr};

use aya::programs::TcAttachType;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use lodestone_api::condition::READY;
use lodestone_tests::manifest::{Manifest, TOOLBOX_HTTP, UDP_ECHO, service};
use lodestone_tests::{
    Attached, Capture, Class, Family, ForeignProgram, Host, Namespace, Netns, Probe, RunningPod,
    Scenario, Server, TemporaryChange, Workloads, eventually,
};
use serde_json::{Value, json};
use xtask::process::Run;

use crate::leaks::drops;
use crate::steps::until_reason;

const HOLDER: Host = Host::Node(1);
const PODS: Host = Host::Node(2);

#[tokio::test]
async fn an_identity_holds_behind_a_cluster_ip_and_another_program_and_spares_direct_calls() {
    let scenario = Scenario::shared().await;
    let workloads = Workloads::on(PODS, &scenario, &Class::on(&scenario, &[HOLDER]).await).await;
    let Workloads { one_to_one, egress, server, .. } = &workloads;
    let (cluster_ips, capture) = (in_front_of(&scenario, server).await, server.capture());

    for Attached { pod, addresses } in [one_to_one, egress] {
        for (&cluster_ip, address) in cluster_ips.iter().zip(addresses) {
            // Connect from the pod's own cgroup, because a CNI may translate ClusterIPs there.
            let to = [cluster_ip.to_string(), server.at(Family::V4).port().to_string()];
            let call = async || {
                let words = ["exec", &pod.name, "--", "nc", "-w1", &to[0], &to[1]];
                Ok(scenario.kubectl(&words).await?.trim().parse::<SocketAddr>()?)
            };
            assert_eq!(eventually("the ClusterIP is served", call).await.ip(), *address);
        }
        answers_at_its_own_address(pod).await;
    }

    let links = [one_to_one, egress].map(|one| link_of(&one.pod));
    let go_first =
        |link: &String| PODS.within(|| ForeignProgram::tc_first(link, TcAttachType::Ingress));
    let _programs = links.each_ref().map(|link| go_first(link).unwrap());
    for has_been_noticed in [false, true] {
        if has_been_noticed {
            let message = until_reason(&scenario, "egress", READY, "NodeProblem").await;
            assert!(message.contains("Ours is first again"), "{message}");
        }
        for one in [one_to_one, egress] {
            Probe::from(&one.pod).leaves_as(&one.addresses, server).await.unwrap();
        }
    }
    let mut claimed = [&one_to_one.addresses[..], &egress.addresses].concat();
    claimed.sort();
    assert_eq!(capture.sources(), claimed);
}

/// Creates a Service with no selector, whose endpoint is `server`, and returns its ClusterIPs.
async fn in_front_of(namespace: &Namespace, server: &Server) -> Vec<IpAddr> {
    let ports = json!([{"port": server.at(Family::V4).port()}]);
    for (family, kind) in Family::BOTH.into_iter().zip(["IPv4", "IPv6"]) {
        let endpoints = json!([{"addresses": [server.at(family).ip()]}]);
        let slice = Manifest::<EndpointSlice>::new(&kind.to_lowercase())
            .labelled("kubernetes.io/service-name", "outside")
            .with(json!({"addressType": kind, "ports": [{"name": "", "port": ports[0]["port"]}], "endpoints": endpoints}));
        namespace.create(slice).await;
    }
    let manifest = service("outside").spec(json!({"selector": null, "ports": ports}));
    let created: Service = namespace.create(manifest).await;
    created.spec.unwrap().cluster_ips.unwrap().iter().map(|ip| ip.parse().unwrap()).collect()
}

async fn answers_at_its_own_address(pod: &RunningPod) {
    let client = Probe::from(Host::Client);
    for family in Family::BOTH {
        let own = pod.address(family);
        let _route = route(Host::Router, own, &format!("via {}", pod.node.address(family)));
        let page = client.page(own, TOOLBOX_HTTP).await.unwrap();
        assert_eq!(page.client, Host::Client.address(family));
        client.echo_udp(own, UDP_ECHO, 1200).await.unwrap();
        client.ping(own).await.unwrap();
    }
}

fn route(on: Host, to: IpAddr, how: &str) -> TemporaryChange {
    Netns::from(on).change(&format!("route add {to} {how}"), &format!("route delete {to}"))
}

/// The name of the node's end of the pod's veth.
fn link_of(pod: &RunningPod) -> String {
    let links = |netns: Netns| -> Vec<Value> {
        serde_json::from_str(&netns.command("ip").args(["-json", "link"]).read().unwrap()).unwrap()
    };
    let inner = links(pod.into()).into_iter().find(|link| link["ifname"] == "eth0").unwrap();
    let mut outer = links(pod.node.into()).into_iter();
    let outer = outer.find(|link| link["ifindex"] == inner["link_index"]).unwrap();
    outer["ifname"].as_str().unwrap().into()
}

#[tokio::test]
async fn a_route_out_of_a_second_link_shows_nothing_and_the_claim_says_why() {
    const NODE: Host = Host::Node(3);
    let scenario = Scenario::shared().await;
    let workloads = Workloads::on(NODE, &scenario, &Class::on(&scenario, &[HOLDER]).await).await;
    let Workloads { one_to_one, egress, server, .. } = &workloads;

    let cable = format!("link add second up type veth peer second netns {}", Host::Router.netns());
    let _cable = Netns::from(NODE).change(&cable, "link delete second");
    for (host, number) in [(Host::Router, 1), (NODE, 2)] {
        Netns::from(host).ip(&format!(
            "link set second up
             address add 192.0.2.{number}/24 dev second
             address add 2001:db8:2::{number}/64 dev second nodad"
        ));
    }
    let gateways = Family::BOTH.into_iter().zip(["192.0.2.1", "2001:db8:2::1"]);
    let routes: Vec<_> = gateways
        .map(|(family, via)| route(NODE, server.at(family).ip(), &format!("via {via}")))
        .collect();
    let capture = Capture::start(Host::Client, &server.filter());

    let (before, pod) = (drops(NODE, "unhooked_link").await, Probe::from(&egress.pod).impatient());
    let calls = Family::BOTH.map(|family| pod.connect_to_server(server.at(family)));
    assert!(futures::future::join_all(calls).await.iter().all(Result::is_err));
    let message = until_reason(&scenario, "egress", READY, "NodeProblem").await;
    assert!(message.contains("unhooked_link. List that network"), "{message}");
    assert!(drops(NODE, "unhooked_link").await >= before + 2.0);
    assert!(
        scenario.get::<lodestone_api::PublicIPClaim>("one-to-one").await.is(READY),
        "another's claim"
    );
    assert_eq!(capture.sources(), [] as [IpAddr; 0]);

    drop(routes);
    for one in [one_to_one, egress] {
        Probe::from(&one.pod).leaves_as(&one.addresses, server).await.unwrap();
    }
}
