//! The controller's leaders are paused, killed and replaced, and agents restart.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams};
use lodestone_api::condition::BOUND;
use lodestone_api::{PublicIP, PublicIPClaim, PublicIPClass};
use lodestone_tests::manifest::{HTTP, TCP_ECHO, claim, class, load_balancer};
use lodestone_tests::{Host, Namespace, Object, Probe, Scenario, eventually, neighbour};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use xtask::lab::{AGENT, NAMESPACE};
use xtask::process::Run;

use crate::steps::*;

/// The controller pod that holds the Lease.
#[derive(Debug, PartialEq)]
struct LeaderPod {
    pod: String,
    epoch: u64,
    process: Pid,
}

impl LeaderPod {
    async fn find(admin: &Namespace) -> Self {
        Self::after(admin, 0).await
    }

    async fn after(admin: &Namespace, earlier_epoch: u64) -> Self {
        eventually("a controller is elected", async || {
            let (pod, epoch) = leader(admin).await?;
            ensure!(epoch > earlier_epoch, "{pod} still has the Lease");
            let variable = format!("\0POD_NAME={pod}\0");
            let process = fs::read_dir("/proc")?.flatten().find(|process| {
                let read = |file| fs::read_to_string(process.path().join(file)).unwrap_or_default();
                read("cmdline").starts_with("/lodestone-controller\0")
                    && read("environ").contains(&variable)
            });
            let id = process.with_context(|| format!("{pod} has no process"))?.file_name();
            let process = Pid::from_raw(id.to_string_lossy().parse()?).context("not a process")?;
            Ok(Self { pod, epoch, process })
        })
        .await
    }

    fn signal(&self, signal: Signal) {
        kill_process(self.process, signal).unwrap();
    }
}

/// Wakes a paused controller even if the scenario fails.
struct Paused<'a>(&'a LeaderPod);

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.0.signal(Signal::CONT);
    }
}

async fn until_metric(admin: &Namespace, controller: &LeaderPod, sample: &str) {
    let pod: Pod = admin.in_namespace(NAMESPACE).get(&controller.pod).await;
    let node: Host = pod.spec.unwrap().node_name.unwrap().parse().unwrap();
    let address = pod.status.unwrap().pod_ip.unwrap().parse().unwrap();
    eventually(&format!("the controller reports {sample}"), async || {
        let metrics = Probe::from(node).get(address, 9744, "/metrics").await?;
        ensure!(metrics.lines().any(|line| line == sample), "it reports:\n{metrics}");
        Ok(())
    })
    .await;
}

async fn versions<K: Object>(admin: &Namespace) -> Vec<Option<String>> {
    let all = admin.api::<K>().list(&ListParams::default()).await.unwrap();
    all.iter().map(K::resource_version).collect()
}

/// Deleting the conntrack entries acts like losing the API server's machine: the watches get no
/// reset, and no data either.
#[tokio::test]
async fn the_controller_notices_that_its_watches_have_silently_died() {
    let scenario = Scenario::exclusive().await;
    let (leader, _) = leader(&scenario).await.unwrap();
    let leader = scenario.in_namespace(NAMESPACE).get::<Pod>(&leader).await;
    let node: Host = leader.spec.unwrap().node_name.unwrap().parse().unwrap();
    let source = format!("--orig-src={}", leader.status.unwrap().pod_ip.unwrap());
    node.command("conntrack").args(["--delete", &source]).read().unwrap();

    scenario.create(claim("web")).await;
    scenario.until_bound("web").await;
}

#[tokio::test]
async fn a_new_leader_and_restarted_agents_change_no_address_and_no_holder() {
    let scenario = Scenario::exclusive().await;
    scenario.create(claim("web").dual()).await;
    deploy(&scenario, "web", "web").await;
    let held = scenario.until_ready("web").await;
    until_ingress(&scenario, "web", &held).await;
    let holders = async || [neighbour(held[0]).await.unwrap(), neighbour(held[1]).await.unwrap()];
    let written =
        async || (versions::<PublicIPClaim>(&scenario).await, versions::<Service>(&scenario).await);
    let before = (holders().await, written().await);
    let mut connection = Probe::from(Host::Client).connect(held[0], TCP_ECHO).await.unwrap();

    let system = scenario.in_namespace(NAMESPACE);
    let old = LeaderPod::find(&scenario).await;
    system.delete::<Pod>(&old.pod).await;
    let new = LeaderPod::after(&scenario, old.epoch).await;
    until_metric(&scenario, &new, "lodestone_controller_agents 3").await;
    connection.echo(1000).await.unwrap();

    system
        .kubectl(&["delete", "pods", "--selector=app.kubernetes.io/component=agent"])
        .await
        .unwrap();
    system.kubectl(&["rollout", "status", AGENT]).await.unwrap();
    until_metric(&scenario, &new, "lodestone_controller_agents 3").await;
    connection.echo(1000).await.unwrap();
    assert_eq!((holders().await, written().await), before);
}

#[tokio::test]
async fn a_leader_that_was_paused_and_deposed_does_no_harm_when_it_wakes() {
    let scenario = Scenario::exclusive().await;
    let pool = Pool::new(&scenario, 40, json!({})).await;
    scenario.create(claim("web")).await;
    let (blue, green) =
        tokio::join!(deploy(&scenario, "blue", "web"), deploy(&scenario, "green", ""));
    let address = scenario.until_ready("web").await[0];
    until_served(address, &blue).await;

    // The leader is paused in the middle of its work, with more events waiting in its sockets.
    let old = LeaderPod::find(&scenario).await;
    let names: Vec<_> = (0..30).map(|n| format!("claim-{n}")).collect();
    let create = async |names: &[String]| {
        futures::future::join_all(names.iter().map(|name| scenario.create(pool.claim(name)))).await
    };
    create(&names[..20]).await;
    old.signal(Signal::STOP);
    let paused = Paused(&old);
    create(&names[20..]).await;

    annotate(&scenario, "blue", None).await;
    scenario.update(load_balancer("green").claiming("web")).await;
    until_served(address, &green).await;
    let new = LeaderPod::after(&scenario, old.epoch).await;
    let all_bound = async || {
        let mut bound = Vec::new();
        for name in &names {
            bound.extend(scenario.until_bound(name).await);
        }
        bound
    };
    let bound = all_bound().await;

    drop(paused);
    until_metric(&scenario, &old, "lodestone_controller_leader 0").await;
    until_metric(&scenario, &old, "lodestone_controller_agents 0").await;
    until_metric(&scenario, &new, "lodestone_controller_agents 3").await;
    assert_eq!(LeaderPod::find(&scenario).await, new);
    assert_eq!(all_bound().await, bound);
    assert_each_has_its_own(&scenario, &pool.name, names.len()).await;
    assert_eq!(Probe::from(Host::Client).page(address, HTTP).await.unwrap().pod, green);
}

#[tokio::test]
async fn five_hundred_claims_made_while_the_leader_is_killed_get_five_hundred_addresses() {
    const CLAIMS: usize = 500;
    let scenario = Scenario::exclusive().await;
    let (name, system) = (scenario.unique("large"), scenario.in_namespace(NAMESPACE));
    scenario
        .create(class(&name, &["198.19.0.0/22"]).spec(json!({"reclaimPolicy": "Delete"})))
        .await;
    let until_class = async |what: &str, holds: &dyn Fn(usize) -> bool| {
        let bound =
            |class: &PublicIPClass| Some(class.status.as_ref()?.ipv4.as_ref()?.bound as usize);
        scenario.until(&name, what, |class| bound(class).is_some_and(holds)).await
    };

    let claims = stream::iter(0..CLAIMS).for_each_concurrent(50, async |n| {
        scenario.create(claim(&format!("claim-{n}")).class(&name)).await;
    });
    let kills = async {
        for progress in [1, 80, 160, 240, 320, 400] {
            until_class(&format!("has bound {progress}"), &|bound| bound >= progress).await;
            let leader = LeaderPod::find(&scenario).await;
            leader.signal(Signal::KILL);
            // Deleting the pod and clearing the Lease only save time. They skip the kubelet's
            // back-off and the Lease's expiry.
            system
                .api::<Pod>()
                .delete(&leader.pod, &DeleteParams::default().grace_period(0))
                .await
                .unwrap();
            system
                .patch::<Lease>("lodestone-controller", json!({"spec": {"holderIdentity": null}}))
                .await;
        }
    };
    tokio::join!(claims, kills);
    until_class("has bound them all", &|bound| bound >= CLAIMS).await;
    assert_each_has_its_own(&scenario, &name, CLAIMS).await;

    let everything = (DeleteParams::default(), ListParams::default());
    scenario.api::<PublicIPClaim>().delete_collection(&everything.0, &everything.1).await.unwrap();
    let is_empty =
        |class: &PublicIPClass| class.status.iter().flat_map(|s| &s.ipv4).any(|u| u.free == "1024");
    scenario.until(&name, "has all its addresses back", is_empty).await;
}

/// Asserts that the class's claims have distinct addresses, and that it has no other PublicIP.
async fn assert_each_has_its_own(admin: &Namespace, class: &str, count: usize) {
    let all = ListParams::default();
    let claims = eventually("every claim is bound", async || {
        let mut claims = admin.api::<PublicIPClaim>().list(&all).await?.items;
        claims.retain(|claim| claim.spec.class_name.as_deref() == Some(class));
        let is_bound =
            |claim: &&PublicIPClaim| claim.condition(BOUND).is_some_and(|c| c.status == "True");
        let bound = claims.iter().filter(is_bound).count();
        ensure!(bound == count, "{bound} are");
        Ok(claims)
    })
    .await;
    let told: BTreeSet<_> =
        claims.iter().map(|c| (c.addresses()[0].to_string(), c.uid())).collect();
    let public_ips = admin.api::<PublicIP>().list(&all).await.unwrap().into_iter();
    let recorded =
        public_ips.map(|public_ip| public_ip.spec).filter(|spec| spec.class_name == class);
    let recorded: BTreeSet<_> =
        recorded.map(|spec| (spec.address, spec.claim_ref.unwrap().uid)).collect();
    assert_eq!(told, recorded);
}
