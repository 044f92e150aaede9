//! A Service during a switch: what its annotations say, and the patches that change its class.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use lodestone_api::condition::{SERVICE_PINNED, find, is_true};
use lodestone_api::{LOAD_BALANCER_CLASS, SOURCE_RANGES_ANNOTATION, SWITCHING_ANNOTATION};
use serde_json::{Value, json};

use crate::cluster::annotation;

/// The annotation that remembers a switched Service's `loadBalancerClass`, for switching back.
const FORMER_CLASS_ANNOTATION: &str = "network.cozystack.io/former-load-balancer-class";
/// The switching annotation of a Service that has no fields to restore.
pub const UNCHANGED: &str = "{}";

pub fn is_switching(service: &Service) -> bool {
    service.annotations().contains_key(SWITCHING_ANNOTATION)
}

pub fn class_of(service: &Service) -> Option<&str> {
    service.spec.as_ref()?.load_balancer_class.as_deref()
}

pub fn pinned(service: &Service) -> Option<bool> {
    find(
        service.status.iter().flat_map(|status| status.conditions.iter().flatten()),
        SERVICE_PINNED,
        None,
    )
    .map(is_true)
}

/// Returns the patch that removes the fields that only a LoadBalancer may have, and saves them in
/// the switching annotation.
pub fn leave_patch(service: &Service) -> Value {
    let spec = json!(service.spec);
    let has_node_ports =
        spec["ports"].as_array().into_iter().flatten().all(|port| port["nodePort"].is_number());
    let mut fields =
        vec!["allocateLoadBalancerNodePorts", "healthCheckNodePort", "loadBalancerSourceRanges"];
    fields.extend((!has_node_ports).then_some("externalTrafficPolicy"));
    let kept = json!({
        "spec": Value::from_iter(fields.iter().map(|field| (*field, spec[field].clone()))),
        "ranges": service.annotations().get(SOURCE_RANGES_ANNOTATION),
    });
    let mut patch = annotation(SWITCHING_ANNOTATION, Some(&kept.to_string()));
    patch["metadata"]["annotations"][SOURCE_RANGES_ANNOTATION] = Value::Null;
    if class_of(service) != Some(LOAD_BALANCER_CLASS) {
        patch["metadata"]["annotations"][FORMER_CLASS_ANNOTATION] = json!(class_of(service));
    }
    patch["spec"] =
        fields.into_iter().chain(["loadBalancerClass"]).map(|field| (field, Value::Null)).collect();
    // The type is chosen so that the Service neither loses nor gains node ports.
    patch["spec"]["type"] = if has_node_ports { "NodePort" } else { "ClusterIP" }.into();
    patch
}

/// Returns the patch that makes the Service a LoadBalancer again, with its saved fields.
pub fn join_patch(service: &Service, ours: bool) -> Result<Value> {
    let saved = service.annotations().get(SWITCHING_ANNOTATION).map_or(UNCHANGED, String::as_str);
    let kept: Value = serde_json::from_str(saved).context("the Service's mark has been changed")?;
    let mut patch = annotation(SOURCE_RANGES_ANNOTATION, kept["ranges"].as_str());
    let former = service.annotations().get(FORMER_CLASS_ANNOTATION).map(String::as_str);
    patch["spec"] = Value::Object(kept["spec"].as_object().cloned().unwrap_or_default());
    patch["spec"]["type"] = "LoadBalancer".into();
    patch["spec"]["loadBalancerClass"] =
        json!(if ours { Some(LOAD_BALANCER_CLASS) } else { former });
    Ok(patch)
}
