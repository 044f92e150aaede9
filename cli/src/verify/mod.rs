//! `verify`: proves Lodestone on a cluster and its CNI, with this machine as the outside world.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::core::NamespaceResourceScope;
use kube::{Resource, ResourceExt};
use lodestone_api::address::object_name;
use lodestone_api::condition::READY;
use lodestone_api::{
    CLAIM_ANNOTATION, EgressIdentity, Family, LOAD_BALANCER_CLASS, PublicIP, PublicIPClaim,
};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::agents::{self, AGENT, is_ready, node_of};
use crate::cluster::{Cluster, Object, describe, list, merge};
use crate::faults::Evidence;
use crate::findings::{Findings, State};
use crate::output::Output;
use crate::{claims, faults, wait};

const NAME: &str = "verify";
const PORT: u16 = 8080;
const CALL_TIMEOUT: Duration = Duration::from_secs(3);
/// Calls are tried again for so long before they count as failed.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Verify {
    /// The class to take the spare address from; without it, the default
    #[arg(long)]
    class: Option<String>,
    /// ipv4 or ipv6
    #[arg(long, default_value = "ipv4", value_parser = claims::family)]
    family: Family,
    /// The node for the pods; without it, the first with an agent
    #[arg(long)]
    node: Option<String>,
    /// The port on this machine that a pod calls; without it, any
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    #[command(flatten)]
    output: Output,
}

/// A step that failed.
struct Failure {
    symptom: String,
    /// What to try if neither the claim nor a node knows the cause.
    guess: &'static str,
}

impl Failure {
    fn words(self, cause: Option<String>) -> String {
        format!("{} {}", self.symptom, cause.as_deref().unwrap_or(self.guess))
    }

    async fn explained(self, cluster: &Cluster, pods_node: &str) -> String {
        self.words(Evidence::after_failure(async || evidence(cluster).await).await.cause(pods_node))
    }
}

/// What cannot be read is left out, so that the failure itself is still reported.
async fn evidence(cluster: &Cluster) -> Evidence {
    Evidence {
        claim: cluster.api().get(NAME).await.ok(),
        nodes: list(&cluster.all()).await.unwrap_or_default(),
    }
}

impl Verify {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        anyhow::ensure!(self.family != Family::Dual, "verify one family at a time");
        let agents = agents::pods(cluster, "agent").await?;
        let is_chosen = |pod: &&Pod| {
            is_ready(pod) && self.node.as_ref().is_none_or(|node| node == node_of(pod))
        };
        let agent = agents
            .iter()
            .find(is_chosen)
            .context("no such node has a ready agent. See: kubectl publicip doctor")?;
        let existing = list(&cluster.all::<PublicIP>()).await?;
        let namespace =
            serde_json::from_value(json!({"metadata": {"generateName": "lodestone-verify-"}}))?;
        let namespace = cluster.all::<Namespace>().create(&Default::default(), &namespace).await?;
        let (cluster, mut findings) = (cluster.within(&namespace.name_any()), Findings::default());

        let outcome = tokio::select! {
            outcome = self.prove(&cluster, agent, &mut findings) => outcome,
            _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
        };
        if let Err(error) = outcome {
            let error = describe(&error);
            let mut evidence = evidence(&cluster).await;
            // A claim whose workload never started is not Ready as a result, which is no cause.
            evidence.claim.take_if(|claim| faults::of_claim(claim).is_none());
            let cause = evidence.cause(node_of(agent)).filter(|cause| !error.contains(cause));
            let detail = cause.map_or(error.clone(), |cause| format!("{error}. {cause}"));
            findings.add("set-up", State::Broken, detail);
        }
        let cleaned = clean_up(&cluster, &existing).await;
        let left = |error| {
            format!("Delete namespace {} and its PublicIP: {}", cluster.namespace, describe(&error))
        };
        findings
            .judge("clean-up", cleaned.map(|()| "The address is free again.".into()).map_err(left));
        findings.report(self.output)
    }

    async fn prove(&self, cluster: &Cluster, agent: &Pod, findings: &mut Findings) -> Result<()> {
        let spec = json!({"className": self.class, "family": self.family, "sharing": "Shared"});
        create::<PublicIPClaim>(cluster, NAME, json!({}), spec).await?;
        let address = *claims::until_bound(cluster, NAME)
            .await?
            .addresses()
            .first()
            .context("it has no address")?;
        let pods = self.start_workload(cluster, agent).await?;
        let (public, brief) =
            (SocketAddr::new(address, PORT), Cluster { timeout: PATIENCE, ..cluster.clone() });

        let broken = async |failure: Failure| {
            (State::Broken, failure.explained(cluster, node_of(agent)).await)
        };

        let answered = async || Ok(call(public).await.map_err(|error| format!("{error:#}")));
        let Ok((own, seen)) = brief.until("the address answers", answered).await else {
            let symptom = format!("{public} does not answer this machine.");
            let guess = "Check the route to it from here, and run kubectl publicip doctor.";
            let (state, detail) = broken(Failure { symptom, guess }).await;
            findings.add("ingress", state, detail);
            return Ok(());
        };
        findings.add(
            "ingress",
            State::Ok,
            format!("A pod on {} answers at {public}.", node_of(agent)),
        );
        let nodes = list(&cluster.all::<Node>()).await?;
        let (state, detail) = match seen {
            _ if seen == own => (State::Ok, format!("The pod sees this machine's own {own}.")),
            _ if seen == address || nodes.iter().any(|node| is_of(node, seen)) => {
                let symptom = format!("The pod sees {seen}, and not {own}.");
                let guess =
                    "Run this outside the cluster, or stop the CNI masquerading what comes in.";
                broken(Failure { symptom, guess }).await
            }
            _ => (
                State::Warning,
                format!(
                    "The pod sees {seen}, and not {own}, as it would if this machine \
                     is behind a NAT."
                ),
            ),
        };
        findings.add("client address", state, detail);
        let (state, detail) = match self.leave(cluster, &pods[0], own, address).await? {
            Ok(detail) => (State::Ok, detail),
            Err(failure) => broken(failure).await,
        };
        findings.add("outbound identity", state, detail);
        let (state, detail) = match police(&brief, &pods, public).await? {
            Ok((state, detail)) => (state, detail.into()),
            Err(failure) => broken(failure).await,
        };
        findings.add("NetworkPolicy", state, detail);
        Ok(())
    }

    /// Returns the server, which also has the identity, and another pod.
    async fn start_workload(&self, cluster: &Cluster, agent: &Pod) -> Result<[Pod; 2]> {
        let selector = json!({"app": "server"});
        create::<EgressIdentity>(
            cluster,
            NAME,
            json!({}),
            json!({"claimName": NAME, "podSelector": {"matchLabels": selector}}),
        )
        .await?;
        let service = json!({
            "type": "LoadBalancer",
            "loadBalancerClass": LOAD_BALANCER_CLASS,
            "allocateLoadBalancerNodePorts": false,
            "ipFamilies": [self.family],
            "selector": selector,
            "ports": [{"port": PORT}],
        });
        create::<Service>(cluster, NAME, json!({"annotations": {CLAIM_ANNOTATION: NAME}}), service)
            .await?;
        let accounts = cluster.api::<k8s_openapi::api::core::v1::ServiceAccount>();
        cluster
            .until("the namespace takes pods", async || {
                Ok(wait::unless(accounts.get_opt("default").await?.is_some(), ""))
            })
            .await?;
        let image = agent
            .spec
            .iter()
            .flat_map(|spec| &spec.containers)
            .find_map(|container| container.image.as_ref());
        for name in ["server", "neighbour"] {
            // The agent's image is on its node already.
            let spec = json!({
                "nodeName": node_of(agent),
                "dnsPolicy": "Default",
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "terminationGracePeriodSeconds": 0,
                "tolerations": [{"operator": "Exists"}],
                "containers": [{
                    "name": "verify",
                    "image": image,
                    "imagePullPolicy": "IfNotPresent",
                    "command": [AGENT, "verify", "serve", PORT.to_string()],
                    "securityContext": {
                        "runAsNonRoot": true,
                        "runAsUser": 65532,
                        "allowPrivilegeEscalation": false,
                        "capabilities": {"drop": ["ALL"]},
                        "seccompProfile": {"type": "RuntimeDefault"},
                    },
                }],
            });
            create::<Pod>(cluster, name, json!({"labels": {"app": name}}), spec).await?;
        }
        let running = async |name: &str| {
            cluster
                .until(&format!("pod {name} runs"), async || {
                    let pod: Pod = cluster.api().get(name).await?;
                    Ok(wait::unless(
                        is_ready(&pod),
                        format!("See: kubectl describe pod -n {} {name}", cluster.namespace),
                    )
                    .map(|()| pod))
                })
                .await
        };
        let pods = [running("server").await?, running("neighbour").await?];
        cluster
            .until_claim(NAME, "is Ready", |claim| {
                Ok(wait::condition(claim, READY)
                    .and(wait::unless(claim.attachments().len() == 2, "It is being attached.")))
            })
            .await?;
        Ok(pods)
    }

    async fn leave(
        &self,
        cluster: &Cluster,
        pod: &Pod,
        own: IpAddr,
        address: IpAddr,
    ) -> Result<Result<String, Failure>> {
        let listener = TcpListener::bind((own, self.port))
            .await
            .with_context(|| format!("cannot listen on {own}"))?;
        let server = listener.local_addr()?;
        let answer = async {
            loop {
                let (mut stream, caller) = listener.accept().await?;
                stream.write_all(caller.ip().to_string().as_bytes()).await.ok();
            }
        };
        let seen = tokio::select! {
            seen = call_from(cluster, pod, server) => seen?,
            failure = answer => return failure,
        };
        Ok(match seen {
            Some(seen) if seen == address => Ok(format!("The pod leaves as {address}.")),
            Some(seen) => Err(Failure {
                symptom: format!("The pod leaves as {seen}."),
                guess: "If this machine is in one of the cluster's own networks, that is meant: \
                        run this outside them.",
            }),
            None => Err(Failure {
                symptom: format!("The pod cannot reach {server}."),
                guess: "Let it through this machine's firewall, or choose --port.",
            }),
        })
    }
}

/// A CNI that enforces no policy between pods proves nothing about ours.
async fn police(
    cluster: &Cluster,
    [server, neighbour]: &[Pod; 2],
    public: SocketAddr,
) -> Result<Result<(State, &'static str), Failure>> {
    create::<NetworkPolicy>(
        cluster,
        NAME,
        json!({}),
        json!({"podSelector": {}, "policyTypes": ["Ingress"]}),
    )
    .await?;
    let is_denied = async || Ok(wait::unless(call(public).await.is_err(), "It still answers."));
    if cluster.until("the policy closes the address", is_denied).await.is_ok() {
        return Ok(Ok((State::Ok, "A deny rule closes the address.")));
    }
    let ip = server
        .status
        .as_ref()
        .and_then(|status| status.pod_ip.as_ref())
        .context("the pod has no address")?;
    Ok(match call_from(cluster, neighbour, SocketAddr::new(ip.parse()?, PORT)).await? {
        Some(_) => Ok((State::Warning, "The CNI enforces no policy, between pods either.")),
        None => Err(Failure {
            symptom: "A deny rule stops other pods, and not the public address.".into(),
            guess: "Do not rely on policies with this CNI.",
        }),
    })
}

/// Returns this machine's address, and the one that the server saw.
async fn call(server: SocketAddr) -> Result<(IpAddr, IpAddr)> {
    let exchange = async {
        let (mut stream, mut seen) = (TcpStream::connect(server).await?, String::new());
        (&mut stream).take(64).read_to_string(&mut seen).await?;
        Ok((stream.local_addr()?.ip(), seen.parse()?))
    };
    timeout(CALL_TIMEOUT, exchange).await?
}

async fn call_from(cluster: &Cluster, pod: &Pod, server: SocketAddr) -> Result<Option<IpAddr>> {
    let command = [AGENT, "verify", "call", &server.to_string()].map(String::from);
    Ok(agents::run(cluster, pod, command.into()).await?.parse().ok())
}

fn is_of(node: &Node, ip: IpAddr) -> bool {
    let mut addresses = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    let mut networks = node.spec.iter().flat_map(|spec| spec.pod_cidrs.iter().flatten());
    addresses.any(|one| one.address.parse() == Ok(ip))
        || networks
            .any(|one| one.parse::<ipnet::IpNet>().is_ok_and(|network| network.contains(&ip)))
}

async fn create<K>(cluster: &Cluster, name: &str, mut metadata: Value, spec: Value) -> Result<K>
where
    K: Object + Serialize + Resource<DynamicType = (), Scope = NamespaceResourceScope>,
{
    metadata["name"] = name.into();
    let object = json!({
        "apiVersion": K::api_version(&()),
        "kind": K::kind(&()),
        "metadata": metadata,
        "spec": spec,
    });
    Ok(cluster.api().create(&Default::default(), &serde_json::from_value(object)?).await?)
}

/// An address that was Available before is so again, and one from a range returns to it.
async fn clean_up(cluster: &Cluster, existing: &[PublicIP]) -> Result<()> {
    let (claims, public_ips) = (cluster.api::<PublicIPClaim>(), cluster.all::<PublicIP>());
    let addresses = claims.get_opt(NAME).await?.map(|claim| claim.addresses()).unwrap_or_default();
    let before = |name: &String| existing.iter().find(|one| one.name_any() == *name);
    for name in addresses.iter().copied().map(object_name) {
        let policy = if before(&name).is_some() { "Retain" } else { "Delete" };
        merge(&public_ips, &name, json!({"spec": {"reclaimPolicy": policy}})).await?;
    }
    // The namespace's own deletion starts only after some seconds.
    for workload in crate::workload::naming(cluster, NAME).await? {
        workload.drop_claim(cluster, NAME).await?;
    }
    claims.delete_collection(&Default::default(), &Default::default()).await?;
    cluster.all::<Namespace>().delete(&cluster.namespace, &Default::default()).await?;
    cluster
        .until("the claim is gone", async || {
            Ok(wait::unless(claims.get_opt(NAME).await?.is_none(), ""))
        })
        .await?;
    for was in addresses.iter().filter_map(|ip| before(&object_name(*ip))) {
        let spec = json!({"claimRef": null, "reclaimPolicy": was.spec.reclaim_policy});
        merge(&public_ips, &was.name_any(), json!({"spec": spec})).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_cause_takes_the_place_of_the_guess() {
        let failure = || Failure { symptom: "No answer.".into(), guess: "Open the firewall." };
        assert_eq!(failure().words(Some("A proxy took it.".into())), "No answer. A proxy took it.");
        assert_eq!(failure().words(None), "No answer. Open the firewall.");
    }
}
