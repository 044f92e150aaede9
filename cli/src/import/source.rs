//! The objects to import, from files or from a cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use kube::Api;
use kube::api::{ApiResource, DynamicObject};
use kube::discovery;
use serde_json::{Value, json};

use crate::cluster::{Cluster, list};

/// An API group, and a kind in it.
pub type SourceKind = (&'static str, &'static str);

pub const SERVICE: SourceKind = ("", "Service");
pub const POD: SourceKind = ("", "Pod");

const MAX_FILE_BYTES: usize = 512 << 20;

/// Objects keyed by kind, namespace and name, so that order and repeats in a file do not matter.
#[derive(Default)]
pub struct Objects(BTreeMap<&'static str, BTreeMap<(String, String), Value>>);

pub fn names(kinds: &[SourceKind]) -> String {
    kinds.iter().map(|(_, kind)| *kind).collect::<Vec<_>>().join(", ")
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default().trim()
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn namespace(object: &Value) -> &str {
    text(&object["metadata"]["namespace"])
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

pub fn labels(object: &Value) -> BTreeMap<String, String> {
    let all = object["metadata"]["labels"].as_object().into_iter().flatten();
    all.map(|(key, value)| (key.clone(), text(value).into())).collect()
}

/// Returns the addresses in a Service's status, which is the only record of what was allocated.
pub fn reported(service: &Value) -> BTreeSet<IpAddr> {
    items(&service["status"]["loadBalancer"]["ingress"])
        .flat_map(|entry| text(&entry["ip"]).parse())
        .collect()
}

/// Returns the value of the first of these annotations that the object has.
pub fn annotation<'a>(object: &'a Value, keys: &[&str]) -> Option<&'a str> {
    keys.iter()
        .map(|key| text(&object["metadata"]["annotations"][key]))
        .find(|value| !value.is_empty())
}

impl Objects {
    pub fn of(&self, kind: &str) -> impl Iterator<Item = &Value> + Clone + use<'_> {
        self.0.get(kind).into_iter().flat_map(BTreeMap::values)
    }

    pub fn in_namespace(
        &self,
        kind: &str,
        namespace: &str,
    ) -> impl Iterator<Item = &Value> + use<'_> {
        let range =
            (namespace.to_owned(), String::new())..(format!("{namespace}\0"), String::new());
        self.0
            .get(kind)
            .into_iter()
            .flat_map(move |all| all.range(range.clone()))
            .map(|(_, object)| object)
    }

    pub fn get(&self, kind: &str, namespace: &str, name: &str) -> Option<&Value> {
        self.0.get(kind)?.get(&(namespace.into(), name.into()))
    }

    pub fn from_files(paths: &[PathBuf], kinds: &[SourceKind], namespace: &str) -> Result<Self> {
        let mut objects = Self::default();
        for path in paths {
            let documents =
                documents(path).with_context(|| format!("cannot read {}", path.display()))?;
            for (number, document) in (1..).zip(documents) {
                let added = objects.add(document, kinds, namespace);
                added.with_context(|| format!("document {number} of {}", path.display()))?;
            }
        }
        Ok(objects)
    }

    pub async fn from_cluster(cluster: &Cluster, kinds: &[SourceKind]) -> Result<Self> {
        let mut objects = Self::default();
        for &(group, kind) in kinds {
            let Some(resource) = find(cluster, group, kind).await? else { continue };
            for object in
                list(&Api::<DynamicObject>::all_with(cluster.client.clone(), &resource)).await?
            {
                let mut object = json!(object);
                (object["apiVersion"], object["kind"]) = (json!(resource.api_version), json!(kind));
                objects.add(object, kinds, "")?;
            }
        }
        Ok(objects)
    }

    fn add(
        &mut self,
        mut object: Value,
        kinds: &[SourceKind],
        default_namespace: &str,
    ) -> Result<()> {
        let (version, kind) =
            (text(&object["apiVersion"]).to_owned(), text(&object["kind"]).to_owned());
        if let Some(of_items) = kind.strip_suffix("List") {
            for mut item in object["items"].as_array_mut().map(std::mem::take).unwrap_or_default() {
                // The API server's own lists name the kind only once.
                if item.is_object() && item["kind"].is_null() {
                    (item["apiVersion"], item["kind"]) = (json!(version), json!(of_items));
                }
                self.add(item, kinds, default_namespace)?;
            }
            return Ok(());
        }
        let group = version.rsplit_once('/').map_or("", |(group, _)| group);
        let Some(&(_, kind)) = kinds.iter().find(|wanted| **wanted == (group, &*kind)) else {
            let is_half_named = |(wanted_group, wanted_kind): &SourceKind| {
                let is_in_group = !group.is_empty() && group == *wanted_group;
                kind.is_empty() && is_in_group || version.is_empty() && kind == *wanted_kind
            };
            ensure!(!kinds.iter().any(is_half_named), "it needs both an apiVersion and a kind");
            return Ok(());
        };
        ensure!(!name(&object).is_empty(), "this {kind} has no metadata.name");
        if group.is_empty() && namespace(&object).is_empty() && object["metadata"].is_object() {
            object["metadata"]["namespace"] = default_namespace.into();
        }
        self.0
            .entry(kind)
            .or_default()
            .insert((namespace(&object).into(), name(&object).into()), object);
        Ok(())
    }
}

fn documents(path: &Path) -> Result<Vec<Value>> {
    let mut input: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let options = serde_saphyr::options! {
        // Errors quote no input, because the lines around a mistake may hold a password.
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_reader_input_bytes: Some(MAX_FILE_BYTES),
            max_total_scalar_bytes: MAX_FILE_BYTES,
            max_documents: 1_000_000,
            max_nodes: 50_000_000,
            max_events: 100_000_000,
        },
    };
    let documents = serde_saphyr::read_with_options(&mut input, options);
    documents
        .map(|document| document.map_err(|error| anyhow!("{}", error.without_snippet())))
        .collect()
}

/// Finds the most stable version of a kind, if the cluster has the kind at all.
async fn find(cluster: &Cluster, group: &str, kind: &str) -> Result<Option<ApiResource>> {
    let resources = match discovery::group(&cluster.client, group).await {
        Err(kube::Error::Discovery(_)) => return Ok(None),
        found => found?.resources_by_stability(),
    };
    Ok(resources.into_iter().map(|(resource, _)| resource).find(|resource| resource.kind == kind))
}
