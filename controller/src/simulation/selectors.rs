//! The selectors that agents get with a guarded namespace.

use lodestone_proto::agent::{Requirement, Selector};
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::election::claimed;
use super::objects::*;
use crate::object::Kind;

/// Lists the streamed selectors as `key=a,b !key`. An empty string selects all pods.
fn streamed(cluster: &Cluster) -> Vec<String> {
    let requirement = |Requirement { key, values, negated }: &Requirement| {
        let text = format!("{}{key}={}", if *negated { "!" } else { "" }, values.join(","));
        text.trim_end_matches('=').to_owned()
    };
    let selector = |selector: &Selector| {
        selector.requirements.iter().map(requirement).collect::<Vec<_>>().join(" ")
    };
    cluster.leader.guarded[TENANT].selectors.iter().map(selector).collect()
}

fn select(cluster: &mut Cluster, expressions: Value) -> Vec<String> {
    let spec = json!({"podSelector": {"matchExpressions": expressions}});
    cluster.patch(Kind::Identity, "nat", json!({"spec": spec}));
    streamed(cluster)
}

#[test]
fn a_namespace_is_listed_again_when_its_selectors_change() {
    let mut cluster = claimed();
    assert!(streamed(&cluster).is_empty());
    cluster.create(Kind::Identity, identity("nat", "web"));
    assert_eq!(streamed(&cluster), ["app=web"]);
    let expressions = json!([
        {"key": "a", "operator": "In", "values": ["y", "x"]},
        {"key": "b", "operator": "NotIn", "values": ["z"]},
        {"key": "c", "operator": "Exists"},
        {"key": "d", "operator": "DoesNotExist"},
    ]);
    assert_eq!(select(&mut cluster, expressions), ["app=web a=x,y !b=z c !d"]);
    cluster.create(Kind::Identity, identity("other", "web"));
    cluster.delete(Kind::Identity, "nat");
    cluster.replace_leader();
    assert_eq!(streamed(&cluster), ["app=web"]);
}

#[test]
fn a_selector_that_is_invalid_or_too_large_selects_more_and_never_less() {
    let mut cluster = claimed();
    cluster.create(Kind::Identity, identity("nat", "web"));
    let not_in = |values: Vec<String>| json!([{"key": "a", "operator": "NotIn", "values": values}]);
    let numbers = |count| not_in((0..count).map(|n: u32| n.to_string()).collect());
    assert_eq!(select(&mut cluster, json!([{"key": "a", "operator": "Near"}])), [""]);
    assert_eq!(select(&mut cluster, numbers(0)), ["app=web"]);
    assert!(select(&mut cluster, numbers(252))[0].starts_with("app=web !a=0,1,"));
    assert_eq!(select(&mut cluster, numbers(253)), [""]);
    assert_eq!(select(&mut cluster, not_in(vec!["x".repeat(20_000)])), [""]);
}
