//! Tests of tenant isolation: one tenant reaches and passes each limit, and another is unaffected.

use std::net::Ipv6Addr;
use std::time::Duration;

use fastrand::Rng;
use lodestone_proto::limits::*;
use prost::Message;
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::objects::*;
use crate::fleet::AgentEvent;
use crate::object::{Key, Kind};

const IP: &str = "203.0.113.128";

fn in_namespace(namespace: &str, object: Value) -> Value {
    with(object, json!({"metadata": {"namespace": namespace}}))
}

fn ports(count: usize) -> Value {
    (1..=count).map(|n| json!({"name": format!("p{n}"), "port": n})).collect()
}

fn ranges(count: usize) -> Value {
    (0..count).map(|n| format!("10.{}.{}.0/25", n / 256, n % 256)).collect()
}

/// Builds `count` ranges that each expand to 150 networks.
fn wide_ranges(count: u16) -> Value {
    let ends =
        |n| [1, 0xfffe].map(|last| Ipv6Addr::new(0x2001, 0xdb8, n, last, last, last, last, last));
    (0..count).map(ends).map(|[first, last]| format!("{first}-{last}")).collect()
}

/// Creates or updates a claim and a Service of one name, with the given numbers of ports, source
/// ranges and pods.
fn put(cluster: &mut Cluster, namespace: &str, name: &str, [count, sources, pods]: [usize; 3]) {
    let addresses: Vec<_> = (0..pods).map(|n| format!("10.9.0.{n}")).collect();
    let listed: Vec<_> = addresses.iter().map(|ip| (ip.as_str(), true)).collect();
    let spec =
        json!({"spec": {"ports": ports(count), "loadBalancerSourceRanges": ranges(sources)}});
    let objects = [
        (Kind::Claim, object(namespace, name, json!({}))),
        (Kind::Slice, with(slice(name, &listed), json!({"ports": ports(count)}))),
        (Kind::Service, with(service(name, name, 0), spec)),
    ];
    let pods = addresses.iter().map(|ip| (Kind::Pod, pod(namespace, ip, "node3")));
    for (kind, object) in pods.chain(objects) {
        let object = in_namespace(namespace, object);
        let key = super::store::key_of(&object);
        match cluster.store.get(kind, &key) {
            Some(_) => cluster.store.patch(kind, &key, &object),
            None => cluster.store.create(kind, object),
        };
    }
    cluster.settle();
}

/// A cluster whose tenant has a Service larger than its reserve, and an identity with destinations.
fn with_a_modest_tenant() -> Cluster {
    let mut cluster = Cluster::new(&["203.0.113.128/25"]);
    put(&mut cluster, TENANT, "web", [6, 30, 3]);
    cluster.claim("nat");
    let destinations = json!({"spec": {"destinations": ["192.0.2.0/24"]}});
    cluster.create(Kind::Identity, with(identity("nat", "nat"), destinations));
    cluster.create(Kind::Pod, new_pod("caller", "node2", ""));
    assert_eq!(["web", "nat"].map(|claim| cluster.reason(claim, "Ready")), ["Serving"; 2]);
    cluster
}

/// Everything that the controller writes or streams about the tenant, as text to compare.
fn tenants_view(cluster: &Cluster) -> String {
    let kinds = [Kind::Claim, Kind::Service, Kind::Identity];
    let objects = kinds.into_iter().flat_map(|kind| cluster.store.all(kind));
    let objects: Vec<_> = objects.filter(|one| one["metadata"]["namespace"] == TENANT).collect();
    let addresses = cluster.leader.streamed.values().filter(|one| one.claim.starts_with(TENANT));
    format!("{objects:?} {:?} {:?}", Vec::from_iter(addresses), cluster.listed_pod("caller"))
}

#[test]
fn whatever_one_tenant_writes_anothers_plan_and_status_stay_as_they_are() {
    for seed in 0..2 {
        let (mut cluster, mut rng) = (with_a_modest_tenant(), Rng::with_seed(seed));
        let before = tenants_view(&cluster);
        cluster.create(Kind::Pod, in_namespace(RIVAL, new_pod("theirs", "node2", "")));
        for step in 0..10 {
            let name = format!("rival-{}", rng.u8(..6));
            let mut near = |limit| rng.choice([1, 2, limit / 2, limit, limit + 1]).unwrap();
            let sizes = [near(PORTS_OF_A_CLAIM), near(SOURCE_RANGES_OF_A_SERVICE), near(5)];
            put(&mut cluster, RIVAL, &name, sizes);
            let destinations =
                json!({"spec": {"excludedDestinations": wide_ranges(near(12) as u16)}});
            let identity = with(identity(&format!("rival-{step}"), &name), destinations);
            cluster.create(Kind::Identity, in_namespace(RIVAL, identity));

            assert_eq!(tenants_view(&cluster), before, "seed {seed}, step {step}: {sizes:?}");
            let theirs =
                cluster.leader.streamed.values().filter(|one| one.claim.starts_with(RIVAL));
            let bytes: usize = theirs.map(|address| address.encoded_len()).sum();
            assert!(bytes < 3 << 20, "seed {seed}, step {step}: agents are sent {bytes} bytes");
        }

        // An address never loses room that it has, so only growing shows whose share the rival used.
        for number in 0..4 {
            put(
                &mut cluster,
                RIVAL,
                &format!("filler-{number}"),
                [1, SOURCE_RANGES_OF_A_SERVICE, 1],
            );
        }
        assert_eq!(cluster.reason("filler-3", "Ready"), "ShareExceeded", "seed {seed}");
        assert_eq!(tenants_view(&cluster), before, "seed {seed}");
        put(&mut cluster, TENANT, "web", [6, SOURCE_RANGES_OF_A_SERVICE, 3]);
        assert_eq!(cluster.reason("web", "Ready"), "Serving", "seed {seed}");
    }
}

#[test]
fn a_long_list_of_source_ranges_is_sent_once_and_one_past_the_limit_closes_its_service() {
    let mut cluster = Cluster::new(&["203.0.113.128/25"]);
    put(&mut cluster, TENANT, "web", [320, 5000, 1]);
    let ports = &cluster.streamed(IP).ports;
    assert!(ports.iter().all(|port| port.restricted && port.source_list == ports[0].source_list));
    assert_eq!(ports.iter().map(|port| port.source_ranges.len()).sum::<usize>(), 5000);
    assert_eq!((ports.len(), cluster.reason("web", "Ready")), (320, "Serving"));

    for (sizes, reason) in [
        ([1, SOURCE_RANGES_OF_A_SERVICE + 1, 1], "TooManySourceRanges"),
        ([10_001, 0, 1], "TooManyPorts"),
    ] {
        put(&mut cluster, TENANT, "web", sizes);
        assert_eq!(cluster.reason("web", "Ready"), reason);
        assert_eq!(cluster.streamed(IP).ports, []);
    }
}

#[test]
fn an_identity_with_too_many_destinations_applies_everywhere_and_says_so() {
    let mut cluster = with_a_modest_tenant();
    let destinations = |count| json!({"spec": {"destinations": wide_ranges(count)}});
    let state = |cluster: &Cluster| {
        let listed = cluster.listed_pod("caller").unwrap().destinations.len();
        (listed, cluster.reason_of(Kind::Identity, "nat", "Ready").to_owned())
    };
    let refused = (0, "TooManyDestinations".to_owned());
    cluster.patch(Kind::Identity, "nat", destinations(120));
    assert_eq!(state(&cluster), refused);

    cluster.delete(Kind::Identity, "nat");
    for number in 0..4 {
        let unused = json!({"spec": {"podSelector": {"matchLabels": {"app": "none"}}}});
        let older = with(with(identity(&format!("a{number}"), "none"), unused), destinations(12));
        cluster.create(Kind::Identity, older);
    }
    cluster.create(Kind::Identity, with(identity("nat", "nat"), destinations(12)));
    assert_eq!(state(&cluster), refused);
    cluster.delete(Kind::Identity, "a0");
    assert_eq!(state(&cluster), (12 * 150, "Serving".to_owned()));
}

#[test]
fn an_address_past_its_namespaces_share_is_closed_until_there_is_room() {
    let mut cluster = Cluster::new(&["203.0.113.128/25"]);
    let names = ["d", "c", "b", "a"];
    cluster.claim("a");
    names.iter().for_each(|name| put(&mut cluster, TENANT, name, [1, 10_000, 1]));
    let reasons = |cluster: &Cluster| names.map(|name| cluster.reason(name, "Ready").to_owned());
    assert_eq!(reasons(&cluster), ["Serving", "Serving", "Serving", "ShareExceeded"]);
    assert_eq!(cluster.streamed(IP).ports, []);
    cluster.assert_survives_a_new_leader();

    put(&mut cluster, RIVAL, "theirs", [1, 10_000, 1]);
    assert_eq!(cluster.reason("theirs", "Ready"), "Serving");
    put(&mut cluster, TENANT, "d", [1, 10, 1]);
    assert_eq!(reasons(&cluster), ["Serving"; 4]);
}

#[test]
fn when_others_have_emptied_the_pool_an_address_still_has_its_reserve() {
    let mut cluster = Cluster::new(&["203.0.113.128/25"]);
    let pool = Load::pool(DEFAULT_MAX_ADDRESSES).source_ranges;
    for (number, start) in (0..pool).step_by(8192).enumerate() {
        let namespace = format!("rival-{}", number / 3);
        cluster.store.create(Kind::Namespace, object("", &namespace, json!({})));
        put(
            &mut cluster,
            &namespace,
            &format!("r{start}"),
            [1, 8192 + Load::RESERVED.source_ranges, 1],
        );
    }
    put(&mut cluster, TENANT, "web", [4, 4, 2]);
    assert_eq!(cluster.reason("web", "Ready"), "Serving");
    put(&mut cluster, TENANT, "web", [4, 5, 2]);
    assert_eq!(cluster.reason("web", "Ready"), "ShareExceeded");
    cluster.delete(Kind::Service, "r0");
    assert_eq!(cluster.reason("web", "Ready"), "Serving");
}

#[test]
fn a_namespace_that_rewrites_a_large_service_waits_and_another_does_not() {
    let mut cluster = with_a_modest_tenant();
    put(&mut cluster, RIVAL, "large", [1, 10_000, 1]);
    let Cluster { store, leader, .. } = &mut cluster;
    leader.now.monotonic += Duration::from_mins(1);
    leader.sent.clear();
    for count in 9990..10_000 {
        for (namespace, name, count) in [(RIVAL, "large", count), (TENANT, "web", count - 9980)] {
            let spec = json!({"spec": {"loadBalancerSourceRanges": ranges(count)}});
            store.patch(Kind::Service, &Key::new(namespace, name), &spec);
            leader.watch(store, Kind::Service, usize::MAX);
            leader.plan();
        }
    }
    let sent =
        |namespace| leader.sent.iter().filter(|one| one.claim.starts_with(namespace)).count();
    assert_eq!([sent(RIVAL), sent(TENANT)], [1, 10]);
    cluster.settle();
    assert_eq!(cluster.streamed(&cluster.outcome("large")).ports[0].source_ranges.len(), 9999);
}

#[test]
fn a_namespace_with_many_writes_waiting_delays_another_by_one() {
    let mut cluster = with_a_modest_tenant();
    let Cluster { store, leader, .. } = &mut cluster;
    for (number, namespace) in [RIVAL; 50].into_iter().chain([TENANT]).enumerate() {
        store.create(
            Kind::Service,
            in_namespace(namespace, service(&format!("s{number}"), "absent", 80)),
        );
    }
    leader.watch(store, Kind::Service, usize::MAX);
    let jobs = std::iter::from_fn(|| leader.next_job());
    assert!(jobs.take(2).any(|job| job.write.key.namespace == TENANT));
}

#[test]
fn no_class_hands_out_an_address_of_the_clusters_own_networks() {
    let mut cluster =
        Cluster::new(&["10.96.0.1", "10.244.1.2", "10.0.1.5", "10.7.0.1", "192.0.2.1"]);
    cluster.create(Kind::ServiceCidr, object("", "kubernetes", json!({"cidrs": ["10.96.0.0/16"]})));
    cluster.patch(Kind::Node, "node1", json!({"spec": {"podCIDRs": ["10.244.1.0/24"]}}));
    cluster.hear("node2", AgentEvent::PodRanges(vec!["10.0.1.0/24".parse().unwrap()]));
    cluster.create(Kind::Pod, pod(RIVAL, "10.7.0.1", "node3"));
    assert_eq!(["first", "second"].map(|name| cluster.claim(name)), ["192.0.2.1", "Exhausted"]);
    assert_eq!(cluster.reason_of(Kind::Class, "public", "Overlapping"), "ClusterNetwork");

    cluster.create(Kind::Class, class("inside", &["10.96.1.0/24"]));
    assert_eq!(cluster.reason_of(Kind::Class, "inside", "Ready"), "ClusterNetwork");
}
