//! Tells an agent whether a pod has an identity, from the API server and not from a cache.

use anyhow::Result;
use kube::Client;
use kube::api::ListParams;
use lodestone_proto::agent::PodName;
use lodestone_proto::agent::classification::Verdict;
use serde_json::Value;

use crate::apiserver::untyped;
use crate::attachment::Selection;
use crate::object::Kind;
use crate::view::{IdentityView, MIRROR_ANNOTATION, PodView};

pub async fn classify(client: &Client, node: &str, name: &PodName) -> Result<Verdict> {
    if !is_a_name(&name.namespace) || !is_a_name(&name.name) {
        return Ok(Verdict::Gone);
    }
    let [pods, identities] =
        [Kind::Pod, Kind::Identity].map(|kind| untyped(client, kind, &name.namespace));
    let all = ListParams::default();
    let (pod, identities) = tokio::try_join!(pods.get_opt(&name.name), identities.list(&all))?;
    let identities = identities.into_iter().flat_map(|object| serde_json::from_value(object.json));
    let identities: Vec<_> = identities.map(IdentityView::new).collect();
    Ok(pod.map_or(Verdict::Gone, |pod| verdict(&pod.json, &identities, node, &name.uid)))
}

/// Checks a name from an agent, because it becomes part of a URL.
fn is_a_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '.')
}

pub fn verdict(object: &Value, identities: &[IdentityView], node: &str, uid: &str) -> Verdict {
    let is_mirror = object["metadata"]["annotations"][MIRROR_ANNOTATION] == uid;
    let pod = PodView::read(object).filter(|pod| pod.node == node && (pod.uid == uid || is_mirror));
    let Some(pod) = pod else { return Verdict::Gone };
    let asks = !pod.claims.is_empty() || Selection::of(&pod, identities.iter()).is_some();
    if asks && pod.can_have_identity() { Verdict::HasIdentity } else { Verdict::Ordinary }
}
