//! Merges label selectors. Other projects take lists of them where Lodestone takes one.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::core::{Selector, SelectorExt};
use serde_json::Value;

pub const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";
pub const TOO_MANY: &str =
    "One selector cannot say this, so there is none. Label them alike, and set one.";

pub fn matches(selector: &LabelSelector, object: &Value) -> bool {
    Selector::try_from(selector.clone())
        .is_ok_and(|selector| selector.matches(&super::source::labels(object)))
}

pub fn one_of(key: &str, values: impl IntoIterator<Item = String>) -> LabelSelector {
    let values = Some(BTreeSet::from_iter(values).into_iter().collect());
    let requirement = LabelSelectorRequirement { key: key.into(), operator: "In".into(), values };
    LabelSelector { match_expressions: Some(vec![requirement]), match_labels: None }
}

pub fn requirements(selector: &LabelSelector) -> Vec<LabelSelectorRequirement> {
    let labels = selector.match_labels.iter().flatten();
    let labels =
        labels.flat_map(|(key, value)| one_of(key, [value.clone()]).match_expressions).flatten();
    labels.chain(selector.match_expressions.iter().flatten().cloned()).collect()
}

/// Merges selectors into one that matches what any of them does, or fails if no single selector
/// can. `Ok(None)` matches everything, as an empty list does.
pub fn any_of(selectors: &[LabelSelector]) -> Result<Option<LabelSelector>, ()> {
    let all: Vec<_> = selectors.iter().map(requirements).collect();
    if all.is_empty() || all.iter().any(Vec::is_empty) {
        return Ok(None);
    }
    if all.iter().all(|one| *one == all[0]) {
        return Ok(Some(selectors[0].clone()));
    }
    let key = &all[0][0].key;
    let is_alike = |one: &Vec<LabelSelectorRequirement>| matches!(&one[..], [only] if only.key == *key && only.operator == "In");
    let values = all.iter().flatten().flat_map(|requirement| requirement.values.clone()).flatten();
    if all.iter().all(is_alike) { Ok(Some(one_of(key, values))) } else { Err(()) }
}
