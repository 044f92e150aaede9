//! A write to the API server. Each is conditional on the version that it was decided from, so the
//! API server refuses one that comes from a stale cache or a deposed leader.

use std::net::IpAddr;

use kube::Resource;
use kube::api::ObjectMeta;
use lodestone_api::address::object_name;
use lodestone_api::{ClaimRef, FINALIZER};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::object::{Key, Kind, MetaExt};

#[derive(Clone, Debug)]
pub struct Write {
    pub kind: Kind,
    pub key: Key,
    pub op: Op,
    /// Preconditions to check against the API server first, since a cache cannot prove that
    /// something is gone.
    pub provided: Vec<Absence>,
    pub role: Role,
    /// The audit records to log once the write has succeeded.
    pub records: Vec<Record>,
}

/// A line of the audit log.
#[derive(Clone, Debug, Default)]
pub struct Record {
    pub event: &'static str,
    pub address: String,
    pub class: String,
    pub namespace: String,
    pub claim: String,
    pub claim_uid: String,
    pub workload: Option<String>,
    pub node: Option<String>,
    pub ports: Option<String>,
}

/// The precondition that an object does not exist, or that one of its fields does not have a
/// certain claim's UID.
#[derive(Clone, Debug)]
pub struct Absence {
    pub kind: Kind,
    pub key: Key,
    field: &'static str,
    uid: String,
}

impl Absence {
    /// Requires that the claim which a `claimRef` names is gone.
    pub fn of_claim(claim: &ClaimRef) -> Option<Self> {
        let (key, uid) = (Key::new(&claim.namespace, &claim.name), claim.uid.clone()?);
        Some(Self { kind: Kind::Claim, key, field: "/metadata/uid", uid })
    }

    /// Requires that the PublicIP of `ip` does not refer to `claim`.
    pub fn of_binding(ip: IpAddr, claim: &ObjectMeta) -> Option<Self> {
        let (key, uid) = (Key::new("", &object_name(ip)), claim.uid.clone()?);
        Some(Self { kind: Kind::PublicIP, key, field: "/spec/claimRef/uid", uid })
    }

    pub fn holds(&self, live: Option<&Value>) -> bool {
        live.and_then(|live| live.pointer(self.field)).is_none_or(|uid| *uid != self.uid)
    }
}

#[derive(Clone, Debug)]
pub enum Op {
    Create(Value),
    /// A JSON merge patch, so fields that this version does not know are left alone.
    Patch(Value),
    PatchStatus(Value),
    Delete {
        version: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    Plain,
    /// Picks addresses for a claim. These go one at a time, oldest claim first.
    Allocation,
    /// Sets a status that other controllers write too. The number is a hash of the content, by
    /// which a repeated write is recognised.
    Contestable(u64),
}

#[derive(Clone, Debug)]
pub enum Outcome {
    /// The write succeeded. This has the object as stored, if it still exists.
    Done(Option<Value>),
    /// The object had changed, appeared or gone.
    Stale,
    /// Admission, RBAC or validation refused the write.
    Refused(String),
    Failed(String),
}

impl Write {
    fn new(kind: Kind, meta: &ObjectMeta, op: Op) -> Self {
        Self { kind, key: Key::of(meta), op, provided: vec![], role: Role::Plain, records: vec![] }
    }

    pub fn create(kind: Kind, object: &(impl Resource + Serialize)) -> Self {
        Self::new(kind, object.meta(), Op::Create(json!(object)))
    }

    pub fn edit<T: Resource + Serialize + Clone>(
        kind: Kind,
        old: &T,
        edit: impl FnOnce(&mut T),
    ) -> Self {
        let mut new = old.clone();
        edit(&mut new);
        Self::new(kind, old.meta(), Op::Patch(patch(old.meta(), json!(old), json!(new))))
    }

    /// A patch of the status, or `None` if nothing would change.
    pub fn status<S: Serialize + PartialEq>(
        kind: Kind,
        meta: &ObjectMeta,
        old: Option<&S>,
        new: &S,
    ) -> Option<Self> {
        (old != Some(new)).then(|| {
            let patch = patch(meta, json!({"status": old}), json!({"status": new}));
            Self::new(kind, meta, Op::PatchStatus(patch))
        })
    }

    pub fn delete(kind: Kind, meta: &ObjectMeta) -> Self {
        Self::new(kind, meta, Op::Delete { version: meta.resource_version.clone() })
    }

    /// Adds our finalizer, if the object lacks it and can still take it.
    pub fn protect(kind: Kind, meta: &ObjectMeta) -> Option<Self> {
        let finalizers = meta.finalizers.iter().flatten().map(String::as_str).chain([FINALIZER]);
        (!meta.is_protected() && !meta.is_terminating())
            .then(|| Self::finalizers(kind, meta, finalizers.collect()))
    }

    pub fn unprotect(kind: Kind, meta: &ObjectMeta) -> Option<Self> {
        let finalizers = meta.finalizers.iter().flatten().map(String::as_str);
        let others = finalizers.filter(|name| *name != FINALIZER);
        meta.is_protected().then(|| Self::finalizers(kind, meta, others.collect()))
    }

    fn finalizers(kind: Kind, meta: &ObjectMeta, all: Vec<&str>) -> Self {
        Self::merge(kind, meta, json!({"metadata": {"finalizers": all}}))
    }

    pub fn taints(node: &ObjectMeta, all: &[Value]) -> Self {
        Self::merge(Kind::Node, node, json!({"spec": {"taints": all}}))
    }

    pub fn merge(kind: Kind, meta: &ObjectMeta, mut patch: Value) -> Self {
        patch["metadata"]["resourceVersion"] = json!(meta.resource_version);
        Self::new(kind, meta, Op::Patch(patch))
    }

    pub fn provided(self, absences: impl IntoIterator<Item = Absence>) -> Self {
        Self { provided: absences.into_iter().collect(), ..self }
    }

    pub fn recording(self, records: impl IntoIterator<Item = Record>) -> Self {
        Self { records: records.into_iter().collect(), ..self }
    }
}

fn patch(meta: &ObjectMeta, old: Value, new: Value) -> Value {
    let mut patch = difference(old, new);
    patch["metadata"]["resourceVersion"] = json!(meta.resource_version);
    patch
}

/// The merge patch (RFC 7386) that turns `old` into `new`.
pub fn difference(old: Value, new: Value) -> Value {
    match (old, new) {
        (Value::Object(mut old), Value::Object(new)) => {
            let mut patch = Map::new();
            for (name, value) in new {
                let before = old.remove(&name).unwrap_or_default();
                if before != value {
                    patch.insert(name, difference(before, value));
                }
            }
            patch.extend(old.into_iter().map(|(name, _)| (name, Value::Null)));
            patch.into()
        }
        (_, new) => new,
    }
}
