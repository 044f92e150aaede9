//! Addresses that another host has.

use serde_json::json;

use super::cluster::{Cluster, name};
use super::objects::*;
use crate::object::Kind;

const MAC: &str = "02:00:00:00:00:99";

fn plug_in(cluster: &mut Cluster, address: &str) {
    cluster.hosts.insert(address.parse().unwrap(), MAC.into());
    cluster.settle();
}

fn unplug_all(cluster: &mut Cluster) {
    cluster.hosts.clear();
    cluster.settle();
}

#[test]
fn a_hosts_address_is_skipped_until_the_host_has_gone() {
    let mut cluster = Cluster::new(&["203.0.113.128/31"]);
    plug_in(&mut cluster, "203.0.113.128");
    assert_eq!([cluster.claim("a"), cluster.claim("b")], ["203.0.113.129", "Exhausted"]);
    assert!(cluster.has_event("public", "Conflict"));
    unplug_all(&mut cluster);
    assert_eq!(cluster.outcome("b"), "203.0.113.128");
    assert!(cluster.leader.checks.is_empty());
}

#[test]
fn nothing_is_handed_out_unchecked() {
    let mut cluster = Cluster::new(&["203.0.113.128/31"]);
    NODES.into_iter().for_each(|node| cluster.disconnect(node));
    cluster.create(Kind::Claim, object(TENANT, "a", json!({})));
    cluster.outlast_reconnect_grace();
    assert_eq!(cluster.outcome("a"), "WaitingForAgents");
    cluster.connect(NODES[1]);
    assert_eq!(cluster.outcome("a"), "203.0.113.128");
}

#[test]
fn a_rival_stops_the_first_announcement_but_not_a_later_one_and_outlasts_a_leader() {
    let mut cluster = Cluster::new(&["203.0.113.128/31"]);
    let address = cluster.claim("web");
    let state = |cluster: &Cluster| {
        let phase = cluster.get(Kind::PublicIP, &name(&address))["status"]["phase"].as_str();
        let is_announced = !cluster.holder(&address).is_empty();
        format!("{} {} {is_announced}", phase.unwrap(), cluster.reason("web", "Ready"))
    };
    plug_in(&mut cluster, &address);
    cluster.workload("web", "web", "10.244.1.2", NODES[0]);
    assert_eq!(state(&cluster), "Conflict Conflict false");
    cluster.assert_survives_a_new_leader();
    unplug_all(&mut cluster);
    assert_eq!(state(&cluster), "Bound Serving true");

    plug_in(&mut cluster, &address);
    assert_eq!(state(&cluster), "Conflict Conflict true");
    assert!(cluster.has_event("web", "Conflict"));
    cluster.assert_survives_a_new_leader();
    unplug_all(&mut cluster);
    assert_eq!(state(&cluster), "Bound Serving true");
}
