//! MetalLB's BGP peers and BFD profiles.

use lodestone_api::{Bfd, PublicIPPeerSpec};
use serde_json::Value;

use super::fields::{Fields, Notes};
use super::plan::{ImportPlan, peer_spec};
use super::selectors;
use super::source::{Objects, name};
use crate::cluster::duration;

pub fn translate(objects: &Objects, plan: &mut ImportPlan) {
    for object in objects.of("BGPPeer") {
        if let Some(spec) = peer(object, objects, plan.notes) {
            plan.add_peer(object, name(object), spec);
        }
    }
    for profile in objects.of("BFDProfile") {
        if objects.of("BGPPeer").all(|peer| peer["spec"]["bfdProfile"] != name(profile)) {
            plan.notes.add(profile, "spec", "No peer that was read uses it.");
        }
    }
}

fn peer(object: &Value, objects: &Objects, notes: &Notes) -> Option<PublicIPPeerSpec> {
    let mut fields = notes.spec(object);
    if fields.text("vrf").is_some() {
        fields.give_up("vrf", "Lodestone has no VRFs, so the peer is left out.");
        return None;
    }
    let (own, local) =
        (fields.take::<u32>("myASN"), fields.take::<u32>("localASN").filter(|asn| *asn > 0));
    let is_internal = fields.text("dynamicASN").as_deref() == Some("internal");
    let remote = fields.take("peerASN").filter(|asn| *asn > 0).or(own.filter(|_| is_internal));
    let (address, interface) = (fields.text("peerAddress"), fields.text("interface"));
    let Some((local, remote)) =
        local.or(own).zip(remote).filter(|_| address.is_some() || interface.is_some())
    else {
        fields.give_up(
            "peerASN",
            "Lodestone needs both AS numbers and an address or an interface, so the peer \
             is left out.",
        );
        return None;
    };
    let mut spec =
        PublicIPPeerSpec { peer_address: address, interface, ..peer_spec(local, remote) };
    spec.peer_port = fields.take("peerPort").filter(|port| *port > 0).unwrap_or(spec.peer_port);
    spec.source_address = fields.text("sourceAddress");
    spec.multihop = fields.take("ebgpMultiHop").unwrap_or(false);
    spec.hold_time_seconds = seconds(&mut fields, "holdTime").unwrap_or(spec.hold_time_seconds);
    if seconds(&mut fields, "keepaliveTime").is_some_and(|time| time != spec.hold_time_seconds / 3)
    {
        fields.note("keepaliveTime", "Lodestone's is a third of the hold time.");
    }
    // Lodestone always has graceful restart and both address families.
    fields.skip(&["enableGracefulRestart", "dualStackAddressFamily"]);
    spec.node_selector = selectors::any_of(&fields.list("nodeSelectors")).unwrap_or_else(|()| {
        fields.note("nodeSelectors", selectors::TOO_MANY);
        None
    });
    spec.password_secret_name = password(&mut fields, name(object));
    if let Some(wanted) = fields.text("bfdProfile") {
        match objects.of("BFDProfile").find(|profile| name(profile) == wanted) {
            _ if spec.multihop => fields.note("bfdProfile", "Lodestone has no multihop BFD."),
            Some(profile) => spec.bfd = Some(bfd(notes.spec(profile))),
            None => fields.note("bfdProfile", "That profile was not read, so BFD is off."),
        }
    }
    Some(spec)
}

/// Reads a duration in seconds. Zero asks MetalLB for its default, so it gives `None`.
fn seconds(fields: &mut Fields, field: &str) -> Option<u16> {
    let time = duration(&fields.text(field)?).ok().and_then(|time| time.as_secs().try_into().ok());
    if time.is_none() {
        fields.note(field, "It is not a time that BGP can have.");
    }
    time.filter(|time| *time > 0)
}

fn password(fields: &mut Fields, peer: &str) -> Option<String> {
    let mut secret = fields.nested("passwordSecret");
    secret.skip(&["namespace"]);
    if let Some(name) = secret.text("name") {
        secret.note("name", format!("Copy Secret {name} into Lodestone's namespace."));
        return Some(name);
    }
    fields.take::<Value>("password").filter(|password| password != "")?;
    fields.note(
        "password",
        format!(
            "Create Secret {peer}-password in Lodestone's namespace, with this as its key password."
        ),
    );
    Some(format!("{peer}-password"))
}

fn bfd(mut fields: Fields) -> Bfd {
    let [receive, transmit] = ["receiveInterval", "transmitInterval"]
        .map(|field| fields.take::<u16>(field).unwrap_or(300));
    if receive != transmit {
        fields.note(
            "receiveInterval",
            "Lodestone has one interval for both directions, so it takes the longer.",
        );
    }
    Bfd {
        interval_milliseconds: receive.max(transmit),
        multiplier: fields.take("detectMultiplier").unwrap_or(3),
    }
}
