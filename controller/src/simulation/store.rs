//! An in-memory API server with the rules that the controller relies on: versions, finalizers and
//! watches.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use kube::runtime::watcher::Event;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::object::{Key, Kind};
use crate::write::{Op, Outcome, Write};

#[derive(Default)]
pub struct Store {
    pub objects: BTreeMap<Kind, BTreeMap<Key, Value>>,
    pub history: BTreeMap<Kind, Vec<Event<Value>>>,
    pub version: u64,
}

pub fn key_of(object: &Value) -> Key {
    let field = |name: &str| object["metadata"][name].as_str().unwrap_or_default();
    Key::new(field("namespace"), field("name"))
}

impl Store {
    pub fn get(&self, kind: Kind, key: &Key) -> Option<&Value> {
        self.objects.get(&kind)?.get(key)
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = &Value> {
        self.objects.get(&kind).into_iter().flat_map(BTreeMap::values)
    }

    pub fn typed<T: DeserializeOwned>(&self, kind: Kind) -> Vec<T> {
        self.all(kind).map(|object| T::deserialize(object).unwrap()).collect()
    }

    pub fn create(&mut self, kind: Kind, mut object: Value) -> Outcome {
        if self.get(kind, &key_of(&object)).is_some() {
            return Outcome::Stale;
        }
        let resource = kind.resource();
        let created = Timestamp::from_second(self.version as i64 / 10).unwrap().to_string();
        let uid = format!("uid-{}", self.version);
        let stamp = json!({
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            "metadata": {"uid": uid, "creationTimestamp": created, "generation": 1},
        });
        json_patch::merge(&mut object, &stamp);
        self.save(kind, object, false)
    }

    pub fn patch(&mut self, kind: Kind, key: &Key, patch: &Value) -> Outcome {
        let Some(old) = self.unchanged(kind, key, patch["metadata"]["resourceVersion"].as_str())
        else {
            return Outcome::Stale;
        };
        let mut new = old.clone();
        json_patch::merge(&mut new, patch);
        if new["spec"] != old["spec"] {
            new["metadata"]["generation"] =
                json!(old["metadata"]["generation"].as_u64().unwrap() + 1);
        }
        let gone = new["metadata"]["deletionTimestamp"].is_string() && !has_finalizers(&new);
        self.save(kind, new, gone)
    }

    pub fn delete(&mut self, kind: Kind, key: &Key) -> Outcome {
        let deleted = json!({"metadata": {"deletionTimestamp": "2027-01-01T00:00:00Z"}});
        self.patch(kind, key, &deleted)
    }

    /// Whether the write's preconditions hold.
    pub fn permits(&self, write: &Write) -> bool {
        write.provided.iter().all(|absence| absence.holds(self.get(absence.kind, &absence.key)))
    }

    pub fn perform(&mut self, Write { kind, key, op, .. }: &Write) -> Outcome {
        match op {
            Op::Create(object) => self.create(*kind, object.clone()),
            Op::Patch(patch) | Op::PatchStatus(patch) => self.patch(*kind, key, patch),
            Op::Delete { version } => match self.unchanged(*kind, key, version.as_deref()) {
                Some(_) => self.delete(*kind, key),
                None => Outcome::Stale,
            },
        }
    }

    fn unchanged(&self, kind: Kind, key: &Key, version: Option<&str>) -> Option<&Value> {
        let object = self.get(kind, key)?;
        version
            .is_none_or(|version| object["metadata"]["resourceVersion"] == version)
            .then_some(object)
    }

    fn save(&mut self, kind: Kind, mut object: Value, gone: bool) -> Outcome {
        self.version += 1;
        object["metadata"]["resourceVersion"] = json!(self.version.to_string());
        let (objects, history) =
            (self.objects.entry(kind).or_default(), self.history.entry(kind).or_default());
        if gone {
            objects.remove(&key_of(&object));
            history.push(Event::Delete(object));
            Outcome::Done(None)
        } else {
            objects.insert(key_of(&object), object.clone());
            history.push(Event::Apply(object.clone()));
            Outcome::Done(Some(object))
        }
    }
}

fn has_finalizers(object: &Value) -> bool {
    object["metadata"]["finalizers"][0].is_string()
}
