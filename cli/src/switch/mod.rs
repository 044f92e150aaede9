//! `switch`: moves a claim between another backend and Lodestone's agents. Both serve it for a
//! while, so no step leaves it dark, and running the command again finishes an interrupted one.
//! `docs/migration.md` has the order, and why.

mod service;

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use lodestone_api::address::object_name;
use lodestone_api::condition::{BOUND, READY, is_true};
use lodestone_api::{
    ALSO_IN_CLASS_ANNOTATION, LOAD_BALANCER_CLASS, PublicIP, PublicIPClass, PublicIPPhase, Reason,
    SWITCHING_ANNOTATION, TargetKind,
};
use serde_json::json;

use self::service::{UNCHANGED, class_of, is_switching, join_patch, leave_patch, pinned};
use crate::cluster::{Cluster, annotation, duration, merge};
use crate::output::{join, say};
use crate::subject::AddressOrClaim;
use crate::wait;
use crate::workload::{self, is_load_balancer};

#[derive(clap::Args)]
pub struct Switch {
    #[arg(value_name = "ADDRESS|CLAIM")]
    subject: AddressOrClaim,
    /// The class to move to
    #[arg(long, value_name = "CLASS")]
    to: String,
    /// How long the other backend's nodes get to start or stop announcing
    #[arg(long, default_value = "3s", value_parser = duration)]
    overlap: Duration,
}

struct Switching {
    cluster: Cluster,
    claim: String,
    addresses: Vec<IpAddr>,
    services: Vec<String>,
    overlap: Duration,
}

impl Switch {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let (cluster, claim) = self.subject.claim(cluster).await?;
        ensure!(claim.is(BOUND), "the claim is not bound: {}", wait::message(&claim, BOUND));
        let classes = cluster.all::<PublicIPClass>();
        let to = classes.get(&self.to).await?;
        if let Some(fault) =
            to.condition(READY).filter(|ready| !is_true(ready) && ready.reason != Reason::Paused)
        {
            bail!("{}", fault.message);
        }
        let (mut ours, mut foreign) = (None, None);
        for ip in claim.addresses() {
            let public_ip: PublicIP = cluster.all().get(&object_name(ip)).await?;
            ensure!(
                public_ip.provider_id().is_none(),
                "{ip} belongs to a cloud, and cannot leave it"
            );
            let message = public_ip.status.as_ref().and_then(|status| status.message.as_deref());
            ensure!(
                public_ip.phase() != PublicIPPhase::Conflict,
                "{ip}: {}",
                message.unwrap_or_default()
            );
            for name in public_ip
                .annotations()
                .get(ALSO_IN_CLASS_ANNOTATION)
                .into_iter()
                .chain([&public_ip.spec.class_name])
            {
                let is_ours = classes.get_opt(name).await?.is_none_or(|class| class.is_ours());
                *(if is_ours { &mut ours } else { &mut foreign }) = Some(name.clone());
            }
        }
        let workloads = workload::naming(&cluster, &claim.name_any()).await?;
        let mut services = Vec::new();
        for one in workloads {
            if one.kind != TargetKind::Service {
                ensure!(
                    to.is_ours(),
                    "{one} names the claim, and class {} serves only Services",
                    self.to
                );
                continue;
            }
            let service: Service = cluster.api().get(&one.name).await?;
            if is_load_balancer(&service) || is_switching(&service) {
                services.push(one.name);
            }
        }
        let switching = Switching {
            cluster,
            claim: claim.name_any(),
            addresses: claim.addresses(),
            services,
            overlap: self.overlap,
        };
        match (to.is_ours(), ours, foreign) {
            (true, _, foreign) => switching.to_agents(&self.to, foreign.as_deref()).await?,
            (false, _, Some(other)) if other != self.to => {
                bail!("switch it from class {other} to one of Lodestone's own first")
            }
            (false, Some(from), _) => switching.to_backend(&from, &self.to).await?,
            (false, None, _) => switching.set_switching(false).await?,
        }
        say(format!("{} is in class {}.", join(&switching.addresses), self.to))
    }
}

impl Switching {
    async fn to_agents(&self, class: &str, backend: Option<&str>) -> Result<()> {
        let mut leaving = Vec::new();
        for name in &self.services {
            if backend.is_some() || is_switching(&self.cluster.api().get(name).await?) {
                leaving.push(name);
            }
        }
        if backend.is_some() {
            self.set_switching(true).await?;
        }
        eprintln!("Announcing from class {class}");
        if let Err(error) = self.assign(class, backend).await {
            let undo = backend.map(|backend| {
                format!(". The backend still has it. To undo this, run it with --to {backend}")
            });
            bail!("{}{}", crate::cluster::describe(&error), undo.unwrap_or_default());
        }
        if let Some(backend) = backend {
            eprintln!("Fencing it off in class {backend}");
            self.assign(class, None).await?;
            self.until_backend(backend, false).await?;
        }
        if !leaving.is_empty() {
            eprintln!("Taking its Services from the other load balancer");
            for name in &leaving {
                self.leave_class(name).await?;
            }
            // Give the old speaker time to withdraw. It ignores a Service that has our class, so if
            // it missed this step it would announce the address for ever.
            tokio::time::sleep(self.overlap).await;
            for name in &leaving {
                self.join_class(name, true).await?;
            }
            self.set_switching(false).await?;
            self.until_services("has no pin", |service| pinned(service).is_none()).await?;
        }
        Ok(())
    }

    async fn to_backend(&self, from: &str, class: &str) -> Result<()> {
        eprintln!("Giving it to the backend of class {class}");
        let shared = async {
            self.set_switching(true).await?;
            self.assign(from, Some(class)).await?;
            self.until_backend(class, true).await?;
            self.until_services("is pinned", |service| pinned(service) == Some(true)).await?;
            for name in &self.services {
                let service: Service = self.cluster.api().get(name).await?;
                if !is_load_balancer(&service) || class_of(&service) == Some(LOAD_BALANCER_CLASS) {
                    self.leave_class(name).await?;
                    self.join_class(name, false).await?;
                }
            }
            self.until_services("has its address from the backend", |service| {
                let ingress = service
                    .status
                    .iter()
                    .flat_map(|status| &status.load_balancer)
                    .flat_map(|status| status.ingress.iter().flatten());
                ingress
                    .filter_map(|entry| entry.ip.as_ref()?.parse().ok())
                    .any(|ip| self.addresses.contains(&ip))
            })
            .await
        };
        shared.await.with_context(|| {
            format!("Lodestone still serves it. To undo this, run it with --to {from}")
        })?;
        tokio::time::sleep(self.overlap).await;
        eprintln!("Withdrawing it from class {from}");
        self.assign(class, None).await?;
        self.set_switching(false).await
    }

    /// Moves the addresses to `class`, and returns once it serves the claim. The class `also`
    /// serves them too.
    async fn assign(&self, class: &str, also: Option<&str>) -> Result<()> {
        let mut patch = annotation(ALSO_IN_CLASS_ANNOTATION, also);
        patch["spec"] = json!({"className": class});
        for ip in &self.addresses {
            merge(&self.cluster.all::<PublicIP>(), &object_name(*ip), patch.clone()).await?;
        }
        let serves = |claim: &lodestone_api::PublicIPClaim| {
            let has_followed =
                claim.spec.class_name.as_deref() == Some(class) && claim.condition(READY).is_some();
            let served = if claim.attachments().is_empty() { Ok(()) } else { wait::routed(claim) };
            Ok(wait::unless(has_followed, "The controller has yet to follow.").and(served))
        };
        self.cluster
            .until_claim(&self.claim, &format!("is served by class {class}"), serves)
            .await
            .map(drop)
    }

    async fn until_backend(&self, class: &str, has_them: bool) -> Result<()> {
        self.cluster
            .until(&format!("the backend of class {class} is told"), async || {
                let class: PublicIPClass = self.cluster.all().get(class).await?;
                let networks = class.status.iter().flat_map(|status| &status.backend_cidrs);
                let networks: Vec<IpNet> = networks.flat_map(|text| text.parse()).collect();
                let is_told = self
                    .addresses
                    .iter()
                    .all(|ip| networks.iter().any(|net| net.contains(ip)) == has_them);
                let fault = class.condition(READY).filter(|ready| !is_true(ready));
                Ok(wait::unless(is_told, fault.map_or("", |fault| &fault.message)))
            })
            .await
    }

    async fn until_services(&self, what: &str, holds: impl Fn(&Service) -> bool) -> Result<()> {
        for name in &self.services {
            let look = async || {
                Ok(wait::unless(holds(&self.cluster.api().get(name).await?), "See its Events."))
            };
            self.cluster.until(&format!("service/{name} {what}"), look).await?;
        }
        Ok(())
    }

    async fn set_switching(&self, switching: bool) -> Result<()> {
        let api = self.cluster.api::<Service>();
        for name in &self.services {
            // An interrupted run's annotation must stay, as it has the fields to restore.
            if is_switching(&api.get(name).await?) != switching {
                merge(&api, name, annotation(SWITCHING_ANNOTATION, switching.then_some(UNCHANGED)))
                    .await?;
            }
        }
        Ok(())
    }

    /// Gives a Service another type, which is the only way that Kubernetes lets it change its
    /// class.
    async fn leave_class(&self, name: &str) -> Result<()> {
        let api = self.cluster.api::<Service>();
        let service = api.get(name).await?;
        if is_load_balancer(&service) {
            merge(&api, name, leave_patch(&service)).await?;
        }
        Ok(())
    }

    async fn join_class(&self, name: &str, ours: bool) -> Result<()> {
        let api = self.cluster.api::<Service>();
        merge(&api, name, join_patch(&api.get(name).await?, ours)?).await?;
        Ok(())
    }
}
