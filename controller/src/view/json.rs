//! Reads single fields of objects that are kept as JSON. A missing or mistyped field reads as
//! empty.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

pub type Labels = BTreeMap<String, String>;

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

pub fn ip(value: &Value) -> Option<IpAddr> {
    value.as_str()?.parse().ok()
}

pub fn networks(list: &Value) -> Vec<IpNet> {
    items(list).filter_map(|network| network.as_str()?.parse().ok()).collect()
}

pub fn labels(object: &Value) -> Labels {
    let labels = object["metadata"]["labels"].as_object().into_iter().flatten();
    labels.map(|(key, value)| (key.clone(), text(value))).collect()
}
