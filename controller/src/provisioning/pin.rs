//! Pins a Service: writes the annotations and labels that tell another backend its addresses.
//! That takes three steps, and a crash after any of them is safe.
//!
//! 1. Record the pin's keys in the Service's status.
//! 2. Write the annotations and labels.
//! 3. Mark the record as true.
//!
//! Removing a pin goes the other way: first the annotations and labels, and then the record
//! together with the addresses that the backend reported.

use std::collections::BTreeSet;
use std::net::IpAddr;

use lodestone_api::address::object_name;
use lodestone_api::{PublicIPClaim, Reason, SHARING_KEY_ANNOTATION, Sharing};
use lodestone_proto::provisioner::{ADDRESSES, IDS, KEY};
use serde_json::{Value, json};

use super::provisioner;
use crate::cache::Cache;
use crate::cause::{Cause, list};
use crate::object::{Key, Kind, MetaExt};
use crate::view::{Mark, Marks, ServiceView};
use crate::write::Write;

#[derive(Default)]
pub struct Pin {
    marks: Marks,
    rivals: Vec<Mark>,
}

pub fn marks(
    cache: &Cache,
    claim: &PublicIPClaim,
    class: &str,
    addresses: &[IpAddr],
) -> Result<Pin, Cause> {
    let Some(rule) =
        cache.inventory.provisioners.get(class).and_then(|answers| answers.pin.as_ref())
    else {
        return provisioner::check(cache, class).map(|()| Pin::default());
    };
    let id = |ip: &IpAddr| {
        cache.inventory.public_ips[ip].provider_id().cloned().ok_or_else(|| {
            let fix = "Ask an admin to set its source.providerRef";
            Cause::new(
                Reason::NotAdopted,
                format!("PublicIP {} has no provider's ID. {fix}.", object_name(*ip)),
            )
        })
    };
    let own_key = Key::of(&claim.metadata).to_string();
    let key = claim.metadata.annotation(SHARING_KEY_ANNOTATION).unwrap_or(&own_key);
    let fill = |template: &String| {
        let mut value = template.replace(ADDRESSES, &list(addresses).replace(' ', ""));
        if template.contains(IDS) {
            value = value
                .replace(IDS, &addresses.iter().map(id).collect::<Result<Vec<_>, _>>()?.join(","));
        }
        Ok(value.replace(KEY, key))
    };
    let shared = rule.shared_annotations.iter().filter(|_| claim.spec.sharing == Sharing::Shared);
    let annotations = rule.annotations.iter().chain(shared);
    let marks = (annotations.map(|(key, value)| (Mark::Annotation(key.clone()), value)))
        .chain(rule.labels.iter().map(|(key, value)| (Mark::Label(key.clone()), value)));
    Ok(Pin {
        marks: marks
            .map(|(mark, template)| Ok((mark, fill(template)?)))
            .collect::<Result<_, _>>()?,
        rivals: rule.rival_annotations.iter().cloned().map(Mark::Annotation).collect(),
    })
}

pub enum PinStep {
    Edit(Write),
    /// The state of the `Pinned` condition to write, or `None` to remove the condition.
    Record(Option<Result<Cause, Cause>>),
}

/// Returns the next step towards `pin`. If `pin` is `None`, the Service's pin is being removed.
pub fn step(service: &ServiceView, pin: Option<&Pin>) -> PinStep {
    let none = Pin::default();
    let Pin { marks, rivals } = pin.unwrap_or(&none);
    let recorded: BTreeSet<_> = service.recorded_pin().into_iter().flatten().collect();
    if marks.keys().any(|mark| !recorded.contains(mark)) {
        let all: BTreeSet<_> = recorded.iter().chain(marks.keys()).collect();
        return PinStep::Record(Some(Err(Cause::new(Reason::Pinning, list(all)))));
    }
    let mut patch = json!({});
    for mark in recorded.iter().chain(rivals) {
        if service.marks.get(mark) != marks.get(mark) {
            let (field, key) = match mark {
                Mark::Annotation(key) => ("annotations", key),
                Mark::Label(key) => ("labels", key),
            };
            patch["metadata"][field][key] = json!(marks.get(mark));
        }
    }
    // MetalLB refuses a Service that has both `loadBalancerIP` and its own annotation.
    if pin.is_some() && service.has_load_balancer_ip {
        patch["spec"]["loadBalancerIP"] = Value::Null;
    }
    if patch != json!({}) {
        return PinStep::Edit(Write::merge(Kind::Service, &service.metadata, patch));
    }
    PinStep::Record(pin.map(|_| Ok(Cause::new(Reason::Pinned, list(marks.keys())))))
}
