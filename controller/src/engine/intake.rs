//! Decides which versions of objects to store, and when: it drops those that are out of date, and
//! holds back those of a namespace that is being paced.

use std::collections::BTreeMap;
use std::time::Instant;

use kube::runtime::watcher::Event;
use serde_json::Value;

use super::pacing::{Change, Pacing};
use super::versions::Versions;
use crate::object::{Key, Kind};
use crate::write::{Op, Write};

#[derive(Default)]
pub struct Intake {
    versions: BTreeMap<Kind, Versions>,
    pub pacing: Pacing,
}

impl Intake {
    pub fn is_synced(&self) -> bool {
        Kind::WATCHED.iter().all(|kind| self.versions.get(kind).is_some_and(|kind| kind.synced))
    }

    /// Returns the changes that a watch event calls for now.
    pub fn observe(&mut self, kind: Kind, event: Event<Value>, now: Instant) -> Vec<Change> {
        let versions = self.versions.entry(kind).or_default();
        let mut admit = |key, object| self.pacing.admit((kind, key, object), now);
        match event {
            Event::Init => {
                versions.begin_list();
                Vec::new()
            }
            Event::InitDone => {
                versions.end_list().into_iter().filter_map(|key| admit(key, None)).collect()
            }
            Event::InitApply(object) | Event::Apply(object) => {
                let (key, version) = identify(&object);
                Vec::from_iter(
                    versions.seen(&key, version).then(|| admit(key, Some(object))).flatten(),
                )
            }
            Event::Delete(object) => {
                let (key, version) = identify(&object);
                Vec::from_iter(
                    versions.seen_deleted(&key, version).then(|| admit(key, None)).flatten(),
                )
            }
        }
    }

    /// Returns the result of the controller's own write as a change, unless the watch has already
    /// shown that version or a later one.
    pub fn written(&mut self, write: &Write, object: Value) -> Option<Change> {
        let ((key, version), created) = (identify(&object), matches!(write.op, Op::Create(_)));
        self.versions.get_mut(&write.kind)?.written(&key, version, created).then(|| {
            self.pacing.supersede(write.kind, &key);
            (write.kind, key, Some(object))
        })
    }
}

/// An object's key and resource version.
fn identify(object: &Value) -> (Key, u64) {
    let field = |name: &str| object["metadata"][name].as_str().unwrap_or_default();
    (Key::new(field("namespace"), field("name")), field("resourceVersion").parse().unwrap_or(0))
}
