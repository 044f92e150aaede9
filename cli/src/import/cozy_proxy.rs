//! cozy-proxy's Services. It translates all that their pods send, and with `wholeIP` forwards every
//! inbound port.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use lodestone_api::{EgressMode, Sharing};
use serde_json::Value;

use super::plan::{ImportPlan, class_spec};
use super::selectors;
use super::source::{
    Objects, POD, SERVICE, SourceKind, annotation, items, name, namespace, reported, text,
};

pub const KINDS: [SourceKind; 2] = [SERVICE, POD];
/// An EgressIdentity uses the source ports from this one up.
const FIRST_OUTBOUND_PORT: u64 = 16_384;

pub fn serves(service: &Value) -> bool {
    text(&service["metadata"]["labels"]["service.kubernetes.io/service-proxy-name"]) == "cozy-proxy"
}

pub fn translate(objects: &Objects, plan: &mut ImportPlan) {
    let notes = plan.notes;
    for service in objects.of("Service").filter(|service| serves(service)) {
        let (key, addresses) = ((namespace(service), name(service)), reported(service));
        let match_labels = serde_json::from_value(service["spec"]["selector"].clone()).ok();
        let selector = LabelSelector { match_labels, match_expressions: None };
        let is_one_to_one =
            annotation(service, &["networking.cozystack.io/wholeIP"]) == Some("true");
        let has_high_port = items(&service["spec"]["ports"])
            .any(|port| port["port"].as_u64() >= Some(FIRST_OUTBOUND_PORT));
        let obstacle = if addresses.is_empty() {
            Some(("status.loadBalancer", "It has no address to keep."))
        } else if selectors::requirements(&selector).is_empty() {
            Some(("spec.selector", "It has none, so its pods are unknown, and it is left out."))
        } else if has_high_port && !is_one_to_one {
            Some((
                "spec.ports",
                "An outbound identity needs the ports from 16384 up, so it is left \
                 out. Give it wholeIP and a NetworkPolicy.",
            ))
        } else {
            None
        };
        if let Some((field, note)) = obstacle {
            notes.add(service, field, note);
            continue;
        }
        let class = plan.add_class("lodestone-cozy-proxy", class_spec());
        if plan
            .reserve(
                service,
                key,
                &class,
                &addresses,
                if is_one_to_one { Sharing::Exclusive } else { Sharing::Shared },
            )
            .is_none()
        {
            continue;
        }
        if is_one_to_one {
            let pods =
                objects.in_namespace("Pod", key.0).filter(|pod| selectors::matches(&selector, pod));
            pods.for_each(|pod| plan.edit(pod).claims.push(key.1.into()));
            let note = format!(
                "Put the annotation {}={} on its pod's template, and delete the Service.",
                lodestone_api::CLAIM_ANNOTATION,
                key.1
            );
            notes.add(service, "spec.selector", note);
        } else {
            plan.edit(service).claims = vec![key.1.into()];
            plan.add_identity(key, selector, EgressMode::Pods);
            let note = format!(
                "Create it again without cozy-proxy's label, and with loadBalancerClass {}.",
                lodestone_api::LOAD_BALANCER_CLASS
            );
            notes.add(service, "metadata.labels", note);
        }
    }
}
