//! `claim`, `keep` and `release`.

use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use lodestone_api::address::object_name;
use lodestone_api::condition::BOUND;
use lodestone_api::{
    CLAIM_ANNOTATION, Family, PublicIP, PublicIPClaim, PublicIPClaimSpec, PublicIPPhase, Reason,
    Sharing,
};
use serde_json::json;

use crate::cluster::{Cluster, annotation, merge};
use crate::faults::has_reason;
use crate::output::{Consent, Output, join, say};
use crate::subject::{AddressOrClaim, Found};
use crate::{attachments, wait, workload};

#[derive(clap::Args)]
pub struct Claim {
    /// A name for the claim
    name: String,
    /// The class to claim from; without it, the default
    #[arg(long)]
    class: Option<String>,
    /// ipv4, ipv6 or dual; without it, IPv4 or what --address implies
    #[arg(long, value_parser = family)]
    family: Option<Family>,
    /// An address that an admin has created for you. Repeat it for the other family
    #[arg(long = "address", value_name = "ADDRESS")]
    addresses: Vec<IpAddr>,
    /// Let several Services and one outbound identity have it at once
    #[arg(long)]
    shared: bool,
    #[command(flatten)]
    output: Output,
}

pub fn family(text: &str) -> Result<Family> {
    Ok(match &*text.trim().to_lowercase() {
        "ipv4" | "v4" | "4" => Family::IPv4,
        "ipv6" | "v6" | "6" => Family::IPv6,
        "dual" => Family::Dual,
        _ => bail!("write ipv4, ipv6 or dual"),
    })
}

pub fn family_of(addresses: &[IpAddr]) -> Option<Family> {
    match [IpAddr::is_ipv4, IpAddr::is_ipv6].map(|is| addresses.iter().any(is)) {
        [true, true] => Some(Family::Dual),
        [true, false] => Some(Family::IPv4),
        [false, true] => Some(Family::IPv6),
        [false, false] => None,
    }
}

impl Claim {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let (api, name) = (cluster.api::<PublicIPClaim>(), &self.name.trim().to_lowercase());
        let family = self.family.or(family_of(&self.addresses));
        let spec = PublicIPClaimSpec {
            class_name: self.class,
            family: family.unwrap_or_default(),
            public_ip_names: self.addresses.into_iter().map(object_name).collect(),
            sharing: if self.shared { Sharing::Shared } else { Sharing::Exclusive },
            active_target: None,
        };
        if api.get_opt(name).await?.is_none() {
            api.create(&Default::default(), &PublicIPClaim::new(name, spec)).await?;
        } else {
            // An existing claim gets only the fields that the user gave. Its schema refuses a
            // change to an immutable one.
            let mut changes = json!(spec);
            let is_asked = |field: &str| {
                (field != "family" || family.is_some()) && (field != "sharing" || self.shared)
            };
            changes
                .as_object_mut()
                .into_iter()
                .for_each(|all| all.retain(|field, _| is_asked(field)));
            merge(&api, name, json!({"spec": changes})).await?;
        }
        let claim = until_bound(cluster, name).await?;
        self.output.print(&claim, || format!("Claim {name} has {}.", join(claim.addresses())))
    }
}

/// The reasons for an unbound claim that are worth waiting out.
const TRANSIENT: [Reason; 3] =
    [Reason::WaitingForAgents, Reason::WaitingForProvisioner, Reason::WaitingForPublicIP];

/// Waits until the claim is bound, but fails at once if the reason needs someone to act.
pub async fn until_bound(cluster: &Cluster, name: &str) -> Result<PublicIPClaim> {
    cluster
        .until_claim(name, "is bound", |claim| match claim.condition(BOUND) {
            Some(refusal) if !claim.is(BOUND) && !has_reason(refusal, &TRANSIENT) => {
                bail!("claim {name} is not bound: {} ({})", refusal.message, refusal.reason)
            }
            _ => Ok(wait::condition(claim, BOUND)),
        })
        .await
}

#[derive(clap::Args)]
pub struct Keep {
    /// The automatic claim, its address, or service/NAME
    #[arg(value_name = "CLAIM")]
    subject: AddressOrClaim,
    #[command(flatten)]
    output: Output,
}

impl Keep {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let subject = match self.subject {
            AddressOrClaim::Claim { namespace: Some(kind), name }
                if kind == "service" || kind == "svc" =>
            {
                AddressOrClaim::Claim { namespace: None, name: format!("auto-{name}") }
            }
            other => other,
        };
        let (cluster, claim) = subject.claim(cluster).await?;
        let name = claim.name_any();
        if let Some(service) = claim.auto_owner() {
            merge(
                &cluster.api::<Service>(),
                &service.name,
                annotation(CLAIM_ANNOTATION, Some(&name)),
            )
            .await?;
        }
        let is_kept = |claim: &PublicIPClaim| {
            Ok(wait::unless(claim.auto_owner().is_none(), "Its Service still owns it."))
        };
        let claim = cluster.until_claim(&name, "is kept", is_kept).await?;
        self.output.print(&claim, || {
            format!("Claim {name} keeps {} until it is released.", join(claim.addresses()))
        })
    }
}

#[derive(clap::Args)]
pub struct Release {
    #[arg(value_name = "ADDRESS|CLAIM")]
    subject: AddressOrClaim,
    #[command(flatten)]
    consent: Consent,
}

impl Release {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let (cluster, claim) = match self.subject.find(cluster).await? {
            (cluster, Found::Claim(claim)) => (cluster, claim),
            (_, Found::Unclaimed(public_ip)) => return self.free(cluster, &public_ip).await,
        };
        let (name, addresses) = (claim.name_any(), join(claim.addresses()));
        if let Some(service) = claim.auto_owner() {
            bail!(
                "claim {name} is automatic, and would be made again. Delete service/{} instead",
                service.name
            );
        }
        let users = workload::naming(&cluster, &name).await?;
        if !users.is_empty() {
            self.consent.ask(&format!(
                "{addresses} is in use by {}. Detach and release it?",
                join(&users)
            ))?;
            attachments::detach(&cluster, &claim, &users).await?;
        }
        let api = cluster.api::<PublicIPClaim>();
        api.delete(&name, &Default::default()).await?;
        cluster
            .until(&format!("claim {name} is gone"), async || {
                let same = api.get_opt(&name).await?.filter(|now| now.uid() == claim.uid());
                Ok(wait::unless(same.is_none(), "The controller has yet to record the release."))
            })
            .await?;
        say(format!(
            "Claim {name} is released. It had {}.",
            if addresses.is_empty() { "no address" } else { &addresses }
        ))
    }

    async fn free(&self, cluster: &Cluster, public_ip: &PublicIP) -> Result<()> {
        let (api, name, address) =
            (cluster.all::<PublicIP>(), public_ip.name_any(), &public_ip.spec.address);
        ensure!(public_ip.phase() != PublicIPPhase::Bound, "a claim is being bound to {address}");
        if let Some(owner) = &public_ip.spec.claim_ref {
            let (namespace, claim) = (&owner.namespace, &owner.name);
            self.consent.ask(&format!(
                "{address} is kept for claim {namespace}/{claim}. Let anyone have it?"
            ))?;
        }
        api.delete(&name, &Default::default()).await?;
        cluster
            .until(&format!("{address} is free"), async || {
                Ok(wait::unless(
                    api.get_opt(&name).await?.is_none(),
                    "Its class has yet to record it.",
                ))
            })
            .await?;
        say(format!("{address} is no longer held."))
    }
}
