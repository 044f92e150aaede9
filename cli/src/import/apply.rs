//! Writes an import to the cluster. Existing objects are left alone, so a second run finishes an
//! interrupted one.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Namespace, Pod, Service};
use kube::{Api, ResourceExt};
use lodestone_api::condition::{BOUND, READY, is_true};
use lodestone_api::{PublicIP, PublicIPClaim, PublicIPClass, Reason};
use serde::Serialize;

use super::plan::{Edit, ImportPlan};
use super::source::{name, namespace};
use crate::cluster::{Cluster, KubeObject, describe, list, merge};
use crate::output::{join, plain, say};
use crate::wait;

const AT_ONCE: usize = 16;

pub async fn apply(cluster: &Cluster, plan: &ImportPlan<'_>) -> Result<()> {
    check(cluster, plan).await.context("nothing was changed")?;
    let within = |namespace: Option<String>| cluster.within(&namespace.unwrap_or_default());
    let edits = |first| plan.edits.values().filter(move |edit| edit.comes_first == first);

    each(edits(true), async |one| edit(cluster, one).await).await?;
    each(plan.classes.values(), async |one| create(cluster.all(), one).await).await?;
    for name in plan.classes.keys() {
        cluster
            .until(&format!("class {name} works"), async || {
                let class: PublicIPClass = cluster.all().get(name).await?;
                let ready = class.condition(READY);
                Ok(wait::unless(
                    ready.is_some_and(|c| is_true(c) || c.reason == Reason::Paused),
                    ready.map_or("", |c| &c.message),
                ))
            })
            .await?;
    }
    each(&plan.peers, async |one| create(cluster.all(), one).await).await?;
    each(plan.public_ips.values(), async |one| create(cluster.all(), one).await).await?;
    each(plan.claims.values(), async |one| create(within(one.namespace()).api(), one).await)
        .await?;
    // Wait for the claims first, because a pod that names an unbound claim can send nothing.
    for (namespace, name) in plan.claims.keys() {
        cluster
            .within(namespace)
            .until_claim(name, "is bound", |claim| Ok(wait::condition(claim, BOUND)))
            .await?;
    }
    each(plan.identities.values(), async |one| create(within(one.namespace()).api(), one).await)
        .await?;
    each(edits(false), async |one| edit(cluster, one).await).await
}

/// Refuses an import that collides with existing objects. If a Service named an unrelated claim of
/// the same name, its address would change.
async fn check(cluster: &Cluster, plan: &ImportPlan<'_>) -> Result<()> {
    let planned: BTreeMap<_, _> =
        plan.public_ips.values().map(|one| (one.name_any(), &one.spec.claim_ref)).collect();
    for existing in list(&cluster.all::<PublicIP>()).await? {
        let Some(wanted) = planned.get(&existing.name_any()) else { continue };
        let [has, wants] = [&existing.spec.claim_ref, wanted]
            .map(|owner| owner.as_ref().map(|o| (&o.namespace, &o.name)));
        ensure!(
            has == wants,
            "PublicIP {} exists, and is not for the same claim",
            existing.name_any()
        );
    }
    for existing in list(&cluster.all::<PublicIPClaim>()).await? {
        let key = (existing.namespace().unwrap_or_default(), existing.name_any());
        let Some(wanted) = plan.claims.get(&key) else { continue };
        let has_them = wanted
            .spec
            .public_ip_names
            .iter()
            .all(|name| existing.spec.public_ip_names.contains(name));
        ensure!(
            has_them,
            "claim {}/{} exists, with other addresses. Annotate its Service with \
             another name for a claim",
            key.0,
            key.1
        );
    }
    let namespaces = cluster.all::<Namespace>().list_metadata(&Default::default()).await?;
    let namespaces: BTreeSet<_> = namespaces.iter().map(ResourceExt::name_any).collect();
    let missing: BTreeSet<_> = plan
        .claims
        .keys()
        .map(|(namespace, _)| namespace)
        .filter(|one| !namespaces.contains(*one))
        .collect();
    ensure!(missing.is_empty(), "create the namespaces {}", join(missing));
    Ok(())
}

/// Writes every object of one kind, even if some fail, and then fails if any did.
async fn each<T>(
    all: impl IntoIterator<Item = T>,
    write: impl AsyncFn(T) -> Result<String>,
) -> Result<()> {
    let (mut outcomes, mut failed) = (stream::iter(all).map(|one| write(one)).buffered(AT_ONCE), 0);
    while let Some(outcome) = outcomes.next().await {
        match outcome {
            Ok(line) => say(line)?,
            Err(error) => {
                failed += 1;
                eprintln!("{}", plain(&describe(&error)));
            }
        }
    }
    if failed > 0 {
        bail!("{failed} objects were refused. Mend that, and run this again");
    }
    Ok(())
}

async fn create<K: KubeObject<DynamicType = ()> + Serialize>(
    api: Api<K>,
    object: &K,
) -> Result<String> {
    let what = format!("{}/{}", K::kind(&()).to_lowercase(), object.name_any());
    match api.create(&Default::default(), object).await {
        Ok(_) => Ok(format!("{what} created")),
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(format!("{what} unchanged")),
        Err(error) => Err(error).context(what),
    }
}

async fn edit(cluster: &Cluster, edit: &Edit) -> Result<String> {
    let (cluster, name) = (cluster.within(namespace(&edit.object)), name(&edit.object));
    let (kind, outcome) = match edit.object["kind"] == "Service" {
        true => ("service", merge(&cluster.api::<Service>(), name, edit.patch()).await.map(drop)),
        false => ("pod", merge(&cluster.api::<Pod>(), name, edit.patch()).await.map(drop)),
    };
    match outcome {
        Ok(()) => Ok(format!("{kind}/{name} configured")),
        Err(kube::Error::Api(status)) if status.code == 404 => {
            Ok(format!("{kind}/{name} does not exist, and needs {}", edit.patch()))
        }
        Err(error) => Err(error).context(format!("{kind}/{name}")),
    }
}
