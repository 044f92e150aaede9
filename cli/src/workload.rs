//! The things that can have a claim, and how each names one.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::ResourceExt;
use lodestone_api::address::parts;
use lodestone_api::condition::{ATTACHED, SERVICE_ATTACHED, is_true};
use lodestone_api::{CLAIM_ANNOTATION, EgressIdentity, PublicIPClaim, TargetKind};
use serde_json::json;

use crate::cluster::{Cluster, annotation, list, merge};
use crate::output::join;
use crate::wait;

#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub kind: TargetKind,
    pub name: String,
}

impl FromStr for Workload {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().to_lowercase();
        let (kind, name) = text.split_once('/').unwrap_or(("service", &text));
        let kind = match kind.split('.').next().unwrap_or(kind) {
            "service" | "services" | "svc" => TargetKind::Service,
            "pod" | "pods" | "po" => TargetKind::Pod,
            "egressidentity" | "egressidentities" | "egress" => TargetKind::EgressIdentity,
            _ => bail!("write service/NAME, pod/NAME or egressidentity/NAME"),
        };
        Ok(Self { kind, name: name.into() })
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", format!("{:?}", self.kind).to_lowercase(), self.name)
    }
}

/// The claims in an object's annotation.
pub fn named_by(object: &impl ResourceExt) -> Vec<&str> {
    let value = object.annotations().get(CLAIM_ANNOTATION).map_or("", String::as_str);
    parts(value).flat_map(str::split_whitespace).collect()
}

pub fn is_load_balancer(service: &Service) -> bool {
    service.spec.as_ref().and_then(|spec| spec.type_.as_deref()) == Some("LoadBalancer")
}

/// Returns the workloads that have the claim.
pub fn attached(claim: &PublicIPClaim) -> Vec<Workload> {
    claim
        .attachments()
        .iter()
        .map(|had| Workload { kind: had.kind, name: had.name.clone() })
        .collect()
}

/// Returns the workloads that name the claim, whether or not they have it.
pub async fn naming(cluster: &Cluster, claim: &str) -> Result<Vec<Workload>> {
    let apis = (cluster.api::<Service>(), cluster.api::<Pod>(), cluster.api::<EgressIdentity>());
    let all = Default::default();
    let (services, pods, identities) =
        tokio::try_join!(apis.0.list_metadata(&all), apis.1.list_metadata(&all), list(&apis.2))?;
    let services = services
        .iter()
        .filter(|one| named_by(*one).contains(&claim))
        .map(|one| (TargetKind::Service, one.name_any()));
    let pods = pods
        .iter()
        .filter(|one| named_by(*one).contains(&claim))
        .map(|one| (TargetKind::Pod, one.name_any()));
    let identities = identities
        .iter()
        .filter(|one| one.spec.claim_name == claim)
        .map(|one| (TargetKind::EgressIdentity, one.name_any()));
    Ok(services.chain(pods).chain(identities).map(|(kind, name)| Workload { kind, name }).collect())
}

impl Workload {
    pub async fn ensure_exists(&self, cluster: &Cluster) -> kube::Result<()> {
        match self.kind {
            TargetKind::Service => cluster.api::<Service>().get(&self.name).await.map(drop),
            TargetKind::Pod => cluster.api::<Pod>().get(&self.name).await.map(drop),
            TargetKind::EgressIdentity => {
                cluster.api::<EgressIdentity>().get(&self.name).await.map(drop)
            }
        }
    }

    pub async fn name_claim(&self, cluster: &Cluster, claim: &str) -> Result<()> {
        match self.kind {
            TargetKind::Service => {
                let service: Service = cluster.api().get(&self.name).await?;
                ensure!(
                    is_load_balancer(&service),
                    "{self} is not of type LoadBalancer. Set its spec.type"
                );
                if let Some(other) = named_by(&service).into_iter().find(|other| *other != claim) {
                    bail!(
                        "{self} names claim {other}. First run: kubectl publicip \
                         detach {other} {self}"
                    );
                }
                merge(
                    &cluster.api::<Service>(),
                    &self.name,
                    annotation(CLAIM_ANNOTATION, Some(claim)),
                )
                .await?;
            }
            TargetKind::Pod => self.edit_pods_list(cluster, claim, true).await?,
            TargetKind::EgressIdentity => {
                merge(
                    &cluster.api::<EgressIdentity>(),
                    &self.name,
                    json!({"spec": {"claimName": claim}}),
                )
                .await?;
            }
        }
        Ok(())
    }

    /// Makes the workload stop naming the claim. An EgressIdentity must name one, so it is deleted.
    pub async fn drop_claim(&self, cluster: &Cluster, claim: &str) -> Result<()> {
        match self.kind {
            TargetKind::Service => {
                _ = merge(&cluster.api::<Service>(), &self.name, annotation(CLAIM_ANNOTATION, None))
                    .await?
            }
            TargetKind::Pod => self.edit_pods_list(cluster, claim, false).await?,
            TargetKind::EgressIdentity => {
                _ = cluster.api::<EgressIdentity>().delete(&self.name, &Default::default()).await?
            }
        }
        Ok(())
    }

    async fn edit_pods_list(&self, cluster: &Cluster, claim: &str, listed: bool) -> Result<()> {
        let pod: Pod = cluster.api().get(&self.name).await?;
        let mut claims = named_by(&pod);
        claims.extend((!claims.contains(&claim)).then_some(claim));
        claims.retain(|name| listed || *name != claim);
        let claims = Some(join(claims)).filter(|claims| !claims.is_empty());
        merge(&cluster.api::<Pod>(), &self.name, annotation(CLAIM_ANNOTATION, claims.as_deref()))
            .await?;
        Ok(())
    }

    /// Waits until the workload has the claim, and the claim is Ready.
    pub async fn until_served(&self, cluster: &Cluster, claim: &str) -> Result<PublicIPClaim> {
        cluster
            .until(&format!("{self} is served"), async || {
                let claim = cluster.api().get(claim).await?;
                if attached(&claim).contains(self) {
                    return Ok(
                        wait::condition(&claim, lodestone_api::condition::READY).map(|()| claim)
                    );
                }
                Ok(Err(self
                    .refusal(cluster)
                    .await?
                    .unwrap_or_else(|| wait::message(&claim, ATTACHED))))
            })
            .await
    }

    /// Why a Service or an identity says that it does not have its claim.
    pub async fn refusal(&self, cluster: &Cluster) -> Result<Option<String>> {
        let conditions = match self.kind {
            TargetKind::Service => {
                let service: Service = cluster.api().get(&self.name).await?;
                if !is_load_balancer(&service) {
                    return Ok(Some("It is not of type LoadBalancer. Set its spec.type.".into()));
                }
                service.status.and_then(|status| status.conditions)
            }
            TargetKind::Pod => None,
            TargetKind::EgressIdentity => cluster
                .api::<EgressIdentity>()
                .get(&self.name)
                .await?
                .status
                .map(|status| status.conditions),
        };
        let mut refusals = conditions.into_iter().flatten().filter(|condition| !is_true(condition));
        Ok(refusals.find(|c| [ATTACHED, SERVICE_ATTACHED].contains(&&*c.type_)).map(|c| c.message))
    }
}
