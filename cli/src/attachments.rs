//! `attach`, `detach` and `move`.

use anyhow::{Context, Result, bail, ensure};
use kube::ResourceExt;
use lodestone_api::address::parts;
use lodestone_api::condition::{ATTACHED, BOUND};
use lodestone_api::{EgressIdentity, EgressMode, PublicIPClaim, Sharing, TargetKind};
use serde_json::{Value, json};

use crate::cluster::{Cluster, merge};
use crate::output::{Consent, Output, join};
use crate::subject::AddressOrClaim;
use crate::wait;
use crate::workload::{self, Workload};

#[derive(clap::Args)]
pub struct Attach {
    #[arg(value_name = "CLAIM")]
    subject: AddressOrClaim,
    /// service/NAME, pod/NAME or egressidentity/NAME; a bare name is a Service's
    #[arg(required_unless_present = "selector")]
    workload: Option<Workload>,
    /// Make the pods with these labels leave as the address, by an EgressIdentity of the claim's name
    #[arg(short = 'l', long, value_name = "KEY=VALUE,…", conflicts_with = "workload", value_parser = labels)]
    selector: Option<Value>,
    /// With --selector: so does all that those pods forward for a private network
    #[arg(long, requires = "selector")]
    gateway: bool,
    #[command(flatten)]
    output: Output,
}

fn labels(text: &str) -> Result<Value> {
    let pair = |pair: &str| {
        let (key, value) = pair
            .split_once('=')
            .filter(|(key, _)| !key.ends_with('!'))
            .context("write KEY=VALUE")?;
        Ok((key.trim().to_owned(), value.trim_start_matches('=').trim().to_owned()))
    };
    parts(text).map(pair).collect::<Result<Vec<_>>>().map(Value::from_iter)
}

impl Attach {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let (cluster, claim) = self.subject.claim(cluster).await?;
        let name = claim.name_any();
        let workload = self
            .workload
            .unwrap_or(Workload { kind: TargetKind::EgressIdentity, name: name.clone() });
        if self.selector.is_none() {
            workload.ensure_exists(&cluster).await?;
        }
        let can_share = |other: &Workload| {
            claim.spec.sharing == Sharing::Shared
                && other.kind != TargetKind::Pod
                && workload.kind != TargetKind::Pod
        };
        if let Some(other) =
            workload::attached(&claim).iter().find(|other| **other != workload && !can_share(other))
        {
            bail!(
                "{other} has claim {name}. To cut over, run: kubectl publicip move {name} {workload}. \
                 To share it: kubectl publicip claim {name} --shared"
            );
        }
        match self.selector {
            Some(labels) => write_identity(&cluster, &name, labels, self.gateway).await?,
            None => workload.name_claim(&cluster, &name).await?,
        }
        let claim = workload.until_served(&cluster, &name).await?;
        self.output.print(&claim, || format!("{workload} has {}.", join(claim.addresses())))
    }
}

async fn write_identity(
    cluster: &Cluster,
    claim: &str,
    labels: Value,
    gateway: bool,
) -> Result<()> {
    let mode = if gateway { EgressMode::Gateway } else { EgressMode::Pods };
    let spec = json!({"claimName": claim, "mode": mode, "podSelector": {"matchLabels": labels}});
    let (api, new) = (cluster.api(), EgressIdentity::new(claim, serde_json::from_value(spec)?));
    match api.get_opt(claim).await? {
        Some(EgressIdentity { spec, .. }) => ensure!(
            spec == new.spec,
            "egressidentity/{claim} exists, and differs. Edit or delete it"
        ),
        None => _ = api.create(&Default::default(), &new).await?,
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct Detach {
    #[arg(value_name = "CLAIM")]
    subject: AddressOrClaim,
    /// Without it, every workload that names the claim
    workload: Option<Workload>,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    output: Output,
}

impl Detach {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let (cluster, claim) = self.subject.claim(cluster).await?;
        let name = claim.name_any();
        ensure!(
            claim.auto_owner().is_none(),
            "claim {name} is automatic. First run: kubectl publicip keep {name}"
        );
        let mut workloads = workload::naming(&cluster, &name).await?;
        if let Some(only) = &self.workload {
            workloads.retain(|one| one == only);
            ensure!(!workloads.is_empty(), "{only} does not name claim {name}");
        }
        if let Some(identity) = workloads.iter().find(|one| one.kind == TargetKind::EgressIdentity)
        {
            self.consent.ask(&format!(
                "This deletes {identity}, and its pods will leave as their nodes. Go on?"
            ))?;
        }
        let claim = detach(&cluster, &claim, &workloads).await?;
        self.output.print(&claim, || match &workload::attached(&claim)[..] {
            [] => format!("Claim {name} holds {}, and nothing has it.", join(claim.addresses())),
            others => format!("{} has claim {name}.", join(others)),
        })
    }
}

pub async fn detach(
    cluster: &Cluster,
    claim: &PublicIPClaim,
    workloads: &[Workload],
) -> Result<PublicIPClaim> {
    let name = claim.name_any();
    // Workloads that only wait for the claim are detached first, or they would inherit it.
    let holders = workload::attached(claim);
    let (holding, waiting): (Vec<_>, Vec<_>) =
        workloads.iter().partition(|one| holders.contains(one));
    for workload in waiting.into_iter().chain(holding) {
        workload.drop_claim(cluster, &name).await?;
    }
    let target =
        claim.spec.active_target.iter().map(|t| Workload { kind: t.kind, name: t.name.clone() });
    if target.into_iter().any(|target| workloads.contains(&target)) {
        merge(&cluster.api::<PublicIPClaim>(), &name, json!({"spec": {"activeTarget": null}}))
            .await?;
    }
    cluster
        .until_claim(&name, "is detached", |claim| {
            let is_off = workload::attached(claim).iter().all(|one| !workloads.contains(one));
            Ok(wait::unless(
                is_off && claim.condition(BOUND).is_some(),
                wait::message(claim, ATTACHED),
            ))
        })
        .await
}

#[derive(clap::Args)]
pub struct Move {
    #[arg(value_name = "CLAIM")]
    subject: AddressOrClaim,
    /// service/NAME, pod/NAME or egressidentity/NAME; a bare name is a Service's
    workload: Workload,
    #[command(flatten)]
    output: Output,
}

impl Move {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let (cluster, before) = self.subject.claim(cluster).await?;
        let (name, workload) = (before.name_any(), &self.workload);
        workload.name_claim(&cluster, &name).await?;
        let target =
            json!({"spec": {"activeTarget": {"kind": workload.kind, "name": workload.name}}});
        merge(&cluster.api::<PublicIPClaim>(), &name, target).await?;
        let claim = workload.until_served(&cluster, &name).await?;
        self.output.print(&claim, || {
            let now = workload::attached(&claim);
            let displaced =
                workload::attached(&before).into_iter().filter(|one| !now.contains(one));
            let hints = displaced.map(|old| {
                let state = if old.kind == TargetKind::Service {
                    "keeps its open connections"
                } else {
                    "has no way out"
                };
                format!("\n{old} {state} until: kubectl publicip detach {name} {old}")
            });
            format!("{workload} has {}.{}", join(claim.addresses()), hints.collect::<String>())
        })
    }
}
