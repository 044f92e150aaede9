//! Which new pods may have an identity, as far as a node can tell with no controller.
//!
//! A guarded namespace has a file on the node's disk, with the selectors of its EgressIdentities as
//! JSON. A file that does not parse guards every pod.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

const CLAIM_ANNOTATION: &str = "network.cozystack.io/public-ip-claim";

pub type Labels = BTreeMap<String, String>;
/// A pod that meets every requirement is selected.
pub type Selector = Vec<Requirement>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Requirement {
    pub key: String,
    /// The values that match. If there are none, any value does.
    pub values: Vec<String>,
    pub negated: bool,
}

impl Requirement {
    fn is_met_by(&self, labels: &Labels) -> bool {
        let is_listed = |value| self.values.is_empty() || self.values.contains(value);
        labels.get(&self.key).is_some_and(is_listed) != self.negated
    }
}

pub fn dir(state_dir: &Path) -> PathBuf {
    state_dir.join("guarded")
}

/// `labels` and `annotations` are the pod's, if the runtime has passed them.
pub fn may_have_an_identity(
    state_dir: &Path,
    namespace: &str,
    labels: Option<&Labels>,
    annotations: Option<&Labels>,
) -> bool {
    let names_a_claim = annotations.map(|all| all.contains_key(CLAIM_ANNOTATION));
    let selectors = match fs::read(dir(state_dir).join(namespace)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return names_a_claim == Some(true);
        }
        read => read.ok().and_then(|json| serde_json::from_slice::<Vec<Selector>>(&json).ok()),
    };
    let may_select = |selector: &Selector| {
        labels.is_none_or(|labels| selector.iter().all(|each| each.is_met_by(labels)))
    };
    names_a_claim != Some(false) || selectors.is_none_or(|all| all.iter().any(may_select))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pods_that_may_have_an_identity_are_guarded() {
        let state = tempfile::tempdir().unwrap();
        fs::create_dir(dir(state.path())).unwrap();
        let mail = r#"[[{"key": "app", "values": ["mail"], "negated": false},
                        {"key": "canary", "values": [], "negated": true}]]"#;
        for (namespace, json) in [("mail", mail), ("claims", "[]"), ("all", "[[]]"), ("v0.1", "")] {
            fs::write(dir(state.path()).join(namespace), json).unwrap();
        }
        let of = |pairs: &[(&str, &str)]| {
            Some(pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect())
        };
        let (none, claiming) = (of(&[]), of(&[(CLAIM_ANNOTATION, "vm")]));
        for (namespace, labels, annotations, guarded) in [
            ("plain", &none, &none, false),
            ("plain", &None, &None, false),
            ("plain", &none, &claiming, true),
            ("claims", &None, &none, false),
            ("claims", &none, &claiming, true),
            ("claims", &none, &None, true),
            ("mail", &of(&[("app", "mail")]), &none, true),
            ("mail", &of(&[("app", "web")]), &none, false),
            ("mail", &of(&[("app", "mail"), ("canary", "1")]), &none, false),
            ("mail", &None, &none, true),
            ("all", &none, &none, true),
            ("v0.1", &none, &none, true),
        ] {
            let found = may_have_an_identity(
                state.path(),
                namespace,
                labels.as_ref(),
                annotations.as_ref(),
            );
            assert_eq!(found, guarded, "{namespace}: {labels:?}, {annotations:?}");
        }
    }
}
