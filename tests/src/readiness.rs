//! Waiting for claims, pods and Events.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Event, Pod, Service};
use kube::ResourceExt;
use kube::api::ListParams;
use lodestone_api::PublicIPClaim;
use lodestone_api::condition::{BOUND, READY};

use crate::{Family, Host, Namespace, eventually};

#[derive(Clone, Debug)]
pub struct RunningPod {
    pub name: String,
    pub uid: String,
    pub node: Host,
    pub addresses: Vec<IpAddr>,
}

impl RunningPod {
    pub fn address(&self, family: Family) -> IpAddr {
        let found = self.addresses.iter().find(|address| Family::of(**address) == family);
        *found.expect("the lab's pods have both families")
    }

    fn from_ready(pod: &Pod) -> Result<Self> {
        let name = pod.name_any();
        ensure!(pod.metadata.deletion_timestamp.is_none(), "{name} is terminating");
        let status = pod.status.clone().unwrap_or_default();
        let mut conditions = status.conditions.iter().flatten();
        ensure!(
            conditions.any(|c| c.type_ == "Ready" && c.status == "True"),
            "{name} is not ready"
        );
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()).context("no node")?;
        let addresses = status.pod_ips.iter().flatten().map(|address| address.ip.parse());
        let uid = pod.uid().context("no UID")?;
        Ok(Self { name, uid, node: node.parse()?, addresses: addresses.collect::<Result<_, _>>()? })
    }
}

/// The addresses in a Service's status.
pub fn ingress(service: &Service) -> Vec<IpAddr> {
    let status = service.status.iter().flat_map(|status| &status.load_balancer);
    let entries = status.flat_map(|balancer| balancer.ingress.iter().flatten());
    entries.filter_map(|entry| entry.ip.as_ref()?.parse().ok()).collect()
}

impl Namespace {
    /// Waits until a condition of the claim has the given status.
    pub async fn until_condition(&self, claim: &str, kind: &str, status: bool) -> PublicIPClaim {
        let status = if status { "True" } else { "False" };
        let has_it = |claim: &PublicIPClaim| {
            claim.condition(kind).is_some_and(|found| found.status == status)
        };
        self.until(claim, &format!("has {kind}={status}"), has_it).await
    }

    /// Waits until the claim is bound, and returns its addresses.
    pub async fn until_bound(&self, claim: &str) -> Vec<IpAddr> {
        self.until_condition(claim, BOUND, true).await.addresses()
    }

    /// Waits until the claim says that a packet sent now is served, and returns its addresses.
    pub async fn until_ready(&self, claim: &str) -> Vec<IpAddr> {
        self.until_condition(claim, READY, true).await.addresses()
    }

    /// Waits until a toolbox Deployment has rolled out and its old pods are gone.
    pub async fn until_running(&self, deployment: &str) -> Vec<RunningPod> {
        eventually(&format!("Deployment {deployment} has rolled out"), async || {
            let Deployment { metadata, spec, status } = self.api().get(deployment).await?;
            let (wanted, status) =
                (spec.and_then(|spec| spec.replicas), status.unwrap_or_default());
            ensure!(status.observed_generation == metadata.generation, "its change was not seen");
            let (wanted, updated) = (wanted.unwrap_or(1), status.updated_replicas.unwrap_or(0));
            ensure!(updated == wanted, "{updated} of {wanted} pods are up to date");

            let selector = ListParams::default().labels(&format!("app={deployment}"));
            let pods = self.api::<Pod>().list(&selector).await?.items;
            ensure!(pods.len() == usize::try_from(wanted)?, "it has {} pods", pods.len());
            pods.iter().map(RunningPod::from_ready).collect()
        })
        .await
    }

    /// Waits until a pod that no Deployment owns is ready.
    pub async fn until_pod(&self, name: &str) -> RunningPod {
        let ready = async || RunningPod::from_ready(&self.api().get(name).await?);
        eventually(&format!("Pod {name} is ready"), ready).await
    }

    /// Lets a `lingering` pod finish terminating, and waits until it is gone.
    pub async fn finish_terminating(&self, pod: &str) {
        // The pod may end before the command has.
        self.kubectl(&["exec", pod, "--", "touch", "/tmp/go"]).await.ok();
        self.until_gone::<Pod>(pod).await;
    }

    /// Waits for an Event with this reason about the named object, and returns its message.
    pub async fn until_event(&self, object: &str, reason: &str) -> String {
        let about = ListParams::default().fields(&format!("involvedObject.name={object}"));
        eventually(&format!("{object} has a {reason} Event"), async || {
            let events = self.api::<Event>().list(&about).await?.items;
            let reasons: Vec<_> = events.iter().filter_map(|event| event.reason.clone()).collect();
            let found = events.into_iter().rfind(|event| event.reason.as_deref() == Some(reason));
            found.and_then(|event| event.message).with_context(|| format!("it has {reasons:?}"))
        })
        .await
    }
}
