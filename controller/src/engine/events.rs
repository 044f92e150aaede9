//! Emits a Kubernetes Event when a problem first appears, and not again while it lasts.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;

use super::subject::Subject;
use crate::cause::Cause;
use crate::object::Kind;
use crate::reconcile::Decision;
use crate::write::Write;

/// New Events are dropped while this many wait to be written. Conditions still show the problems.
const MAX_BACKLOG: usize = 10_000;

#[derive(Default)]
pub struct Events {
    active: BTreeMap<Subject, Vec<Cause>>,
    backlog: VecDeque<Write>,
}

impl Events {
    pub fn update(
        &mut self,
        subject: &Subject,
        object: Option<(Kind, &ObjectMeta)>,
        decision: &Decision,
        now: Timestamp,
    ) {
        let old = self.active.remove(subject).unwrap_or_default();
        let Some((kind, meta)) = object else { return };
        let warnings = decision.warnings.iter().map(|cause| ("Warning", cause));
        let all = warnings.chain(decision.hint.iter().map(|cause| ("Normal", cause)));
        for (type_, cause) in all.clone().filter(|(_, cause)| !old.contains(cause)) {
            self.emit(kind, meta, type_, cause, now);
        }
        let active: Vec<_> = all.map(|(_, cause)| cause.clone()).collect();
        if !active.is_empty() {
            self.active.insert(subject.clone(), active);
        }
    }

    pub fn emit(
        &mut self,
        kind: Kind,
        about: &ObjectMeta,
        type_: &str,
        cause: &Cause,
        now: Timestamp,
    ) {
        if self.backlog.len() >= MAX_BACKLOG {
            return;
        }
        // The Event's name is a hash of its content, so a new leader does not repeat it.
        let mut hasher = DefaultHasher::new();
        (&about.uid, cause.reason.as_str(), &cause.message).hash(&mut hasher);
        let resource = kind.resource();
        let event = Event {
            metadata: ObjectMeta {
                name: Some(format!("lodestone.{:016x}", hasher.finish())),
                namespace: about.namespace.clone().or(Some("default".into())),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some(resource.api_version),
                kind: Some(resource.kind),
                namespace: about.namespace.clone(),
                name: about.name.clone(),
                uid: about.uid.clone(),
                ..ObjectReference::default()
            },
            type_: Some(type_.into()),
            reason: Some(cause.reason.to_string()),
            message: Some(cause.message.clone()),
            source: Some(EventSource { component: Some("lodestone".into()), host: None }),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            count: Some(1),
            ..Event::default()
        };
        self.backlog.push_back(Write::create(Kind::Event, &event));
    }

    pub fn pop(&mut self) -> Option<Write> {
        self.backlog.pop_front()
    }
}
