//! `doctor`: checks the controller, the admission policy, the CNI and each node.

mod cni;
mod reports;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use k8s_openapi::api::core::v1::{Node, Pod, Service};
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use lodestone_api::condition::{HAS_ROOM, READY, find, is_true};
use lodestone_api::{
    AGENT_NOT_READY_TAINT, Hook, Link, PublicIP, PublicIPClass, PublicIPNode, PublicIPPeer,
    PublicIPPhase,
};
use lodestone_inspect::Wire;
use serde_json::json;

use crate::agents::{self, is_ready, node_of};
use crate::cluster::{Cluster, describe, glance, list};
use crate::findings::{Findings, State};
use crate::output::{Output, join};

/// Each is a broadcast.
const MOST_ADDRESSES_ASKED_FOR: usize = 256;
/// Two, since a node does not hear a rival on itself.
const ASKERS_PER_SEGMENT: usize = 2;

#[derive(clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    output: Output,
}

struct Survey {
    nodes: Vec<Node>,
    facts: BTreeMap<String, PublicIPNode>,
    agents: Vec<Pod>,
    classes: Vec<PublicIPClass>,
    addresses: Vec<PublicIP>,
}

impl Doctor {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let mut findings = Findings::default();
        let apis = (
            cluster.all(),
            cluster.all::<PublicIPNode>(),
            cluster.all(),
            cluster.all(),
            cluster.all(),
            cluster.all(),
        );
        let (nodes, facts, classes, addresses, peers, claims, agents, controllers) = tokio::try_join!(
            list(&apis.0),
            list(&apis.1),
            list(&apis.2),
            glance(&apis.3, Default::default()),
            list(&apis.4),
            glance(&apis.5, Default::default()),
            agents::pods(cluster, "agent"),
            agents::pods(cluster, "controller"),
        )?;
        let facts = facts.into_iter().map(|one| (one.name_any(), one)).collect();
        let survey = Survey { nodes, facts, agents, classes, addresses };
        findings.judge("controller", controller(&controllers));
        admission(cluster, &mut findings).await;
        let cilium = cni::cilium_config(cluster).await;
        cni::check(survey.facts.values(), cilium.as_ref(), &mut findings);
        reports::check(&claims, survey.facts.values(), &mut findings);
        survey.check_objects(&peers, &mut findings);
        let wires = survey.ask_agents(cluster).await;
        survey.nodes.iter().for_each(|node| survey.check_node(node, &wires, &mut findings));
        survey.check_rivals(&wires, &mut findings);
        findings.report(self.output)
    }
}

fn controller(pods: &[Pod]) -> Result<String, String> {
    match (pods.iter().filter(|pod| is_ready(pod)).count(), pods.first()) {
        (0, None) => Err("It has no pod. Install the chart, or scale up its Deployment.".into()),
        (0, Some(pod)) => Err(format!("No pod is ready. See: {}", describe_pod(pod))),
        (ready, _) => Ok(format!("{ready} of {} pods are ready.", pods.len())),
    }
}

fn describe_pod(pod: &Pod) -> String {
    format!("kubectl describe pod -n {} {}", pod.namespace().unwrap_or_default(), pod.name_any())
}

/// Tries what a tenant might, as a dry run. No ServiceAccount counts as a cluster admin.
async fn admission(cluster: &Cluster, findings: &mut Findings) {
    let mut config = cluster.config.clone();
    config.auth_info.impersonate = Some("system:serviceaccount:default:lodestone-doctor".into());
    config.auth_info.impersonate_groups = Some(vec!["system:masters".into()]);
    let attempt = async {
        let spec = json!({"ports": [{"port": 1}], "externalIPs": ["192.0.2.1"]});
        let service =
            serde_json::from_value(json!({"metadata": {"generateName": "doctor-"}, "spec": spec}))?;
        let api = Api::<Service>::namespaced(config.try_into()?, "default");
        anyhow::Ok(api.create(&PostParams { dry_run: true, field_manager: None }, &service).await?)
    };
    let (state, detail) = match attempt.await.map_err(|error| describe(&error)) {
        Ok(_) => (
            State::Broken,
            "Any tenant can take any address. Set the chart's admission.enabled=true and \
             admission.mode=enforce."
                .into(),
        ),
        Err(refusal) if refusal.contains("lodestone-addresses") => {
            (State::Ok, "The policy refuses a chosen address.".into())
        }
        Err(other) => (State::Unknown, other),
    };
    findings.add("admission", state, detail);
}

impl Survey {
    fn check_objects(&self, peers: &[PublicIPPeer], findings: &mut Findings) {
        if self.classes.is_empty() {
            findings.add("classes", State::Broken, "There is none. Set the chart's addresses.");
        }
        for class in &self.classes {
            let check = format!("class {}", class.name_any());
            match class.condition(READY) {
                Some(ready) if ready.reason == "Paused" => {
                    findings.add(check, State::Warning, &ready.message)
                }
                Some(ready) => findings.add(
                    check,
                    if is_true(ready) { State::Ok } else { State::Broken },
                    &ready.message,
                ),
                None => {
                    findings.add(check, State::Unknown, "The controller has not looked at it yet.")
                }
            }
        }
        for peer in peers {
            let conditions = peer.status.iter().flat_map(|status| &status.conditions);
            if let Some(ready) = find(conditions, READY, peer.metadata.generation) {
                findings.add(
                    format!("peer {}", peer.name_any()),
                    if is_true(ready) { State::Ok } else { State::Broken },
                    &ready.message,
                );
            }
        }
        for public_ip in self
            .addresses
            .iter()
            .filter(|one| matches!(one.phase(), PublicIPPhase::Conflict | PublicIPPhase::Lost))
        {
            let why = public_ip.status.as_ref().and_then(|status| status.message.clone());
            findings.add(&public_ip.spec.address, State::Broken, why.unwrap_or_default());
        }
    }

    fn uplinks(&self, node: &str) -> impl Iterator<Item = &Link> {
        self.facts
            .get(node)
            .into_iter()
            .flat_map(|facts| &facts.spec.links)
            .filter(|link| link.hook.is_some())
    }

    /// Those that only our agents should answer for. Attached ones come first.
    fn own_addresses(&self) -> Vec<&PublicIP> {
        let ours: BTreeSet<_> = self
            .classes
            .iter()
            .filter(|class| class.is_ours())
            .map(|class| class.name_any())
            .collect();
        let mut all: Vec<_> =
            self.addresses.iter().filter(|one| ours.contains(&one.spec.class_name)).collect();
        all.sort_by_key(|one| one.status.iter().all(|status| status.nodes.is_empty()));
        all
    }

    async fn ask_agents(&self, cluster: &Cluster) -> BTreeMap<String, Result<Wire>> {
        let ready: Vec<_> = self.agents.iter().filter(|pod| is_ready(pod)).cloned().collect();
        let mut by_segment = BTreeMap::<_, Vec<_>>::new();
        for node in ready.iter().map(node_of) {
            self.uplinks(node)
                .for_each(|link| by_segment.entry(segment(link)).or_default().push(node));
        }
        let askers: BTreeSet<_> =
            by_segment.values().flat_map(|nodes| nodes.iter().take(ASKERS_PER_SEGMENT)).collect();
        let addresses = self.own_addresses();
        let topic = |node: &str| {
            let count = if askers.contains(&node) { MOST_ADDRESSES_ASKED_FOR } else { 0 };
            let links = self.uplinks(node).map(|link| format!("--link={}", link.name));
            let asked = addresses.iter().take(count).map(|one| one.spec.address.clone());
            ["wire".into()].into_iter().chain(links).chain(asked).collect()
        };
        agents::inspect(cluster, &ready, topic).await.into_iter().collect()
    }

    fn check_node(
        &self,
        node: &Node,
        wires: &BTreeMap<String, Result<Wire>>,
        findings: &mut Findings,
    ) {
        let name = node.name_any();
        let mut add = |check: &str, state, detail: String| {
            findings.add(format!("{name} {check}"), state, detail)
        };
        let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        if taints.any(|taint| taint.key == AGENT_NOT_READY_TAINT) {
            let detail = format!(
                "It takes no new pods until its agent has connected. If this lasts, check the \
                 agent, and that the CNI's pods tolerate {AGENT_NOT_READY_TAINT}."
            );
            add("taint", State::Warning, detail);
        }
        let Some(agent) = self.agents.iter().find(|pod| node_of(pod) == name) else {
            return add(
                "agent",
                State::Warning,
                "It has none, so its pods cannot be behind a public address.".into(),
            );
        };
        let release = node
            .status
            .as_ref()
            .and_then(|status| status.node_info.as_ref())
            .map_or("", |info| &info.kernel_version);
        let version: Vec<u32> =
            release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
        match version >= vec![6, 1] {
            true => add("kernel", State::Ok, release.into()),
            false => add(
                "kernel",
                State::Broken,
                format!("{release} is too old. Lodestone needs Linux 6.1."),
            ),
        }
        let wire = match wires.get(&name) {
            None => {
                return add(
                    "agent",
                    State::Broken,
                    format!("It is not ready. See: {}", describe_pod(agent)),
                );
            }
            Some(Err(error)) => {
                return add(
                    "agent",
                    State::Broken,
                    format!("It cannot be asked: {}", describe(error)),
                );
            }
            Some(Ok(wire)) => wire,
        };
        let Some(facts) = self.facts.get(&name) else {
            return add("agent", State::Broken, "It has not reached the controller.".into());
        };
        if facts.spec.life % 2 == 1 {
            add(
                "uplink",
                State::Broken,
                "The other nodes have lost it. Check its cable and switch port.".into(),
            );
        }
        for link in facts
            .spec
            .links
            .iter()
            .filter(|link| link.hook.is_some() || !link.hook_reason.is_empty())
        {
            let Link { name: uplink, hook_reason: why, .. } = link;
            match link.hook {
                Some(Hook::Xdp) => add("uplink", State::Ok, format!("{uplink} uses XDP.")),
                Some(Hook::Tc) => add("uplink", State::Ok, format!("{uplink} uses TC: {why}")),
                None => add("uplink", State::Broken, format!("{uplink} has no hook: {why}")),
            }
            let Some(&mtu) = wire.mtu.get(uplink) else { continue };
            match self.largest_mtu(link, wires).filter(|(largest, _)| *largest > mtu) {
                Some((largest, other)) => add(
                    "MTU",
                    State::Broken,
                    format!(
                        "{uplink} has {mtu}, and {other} has {largest} on the same \
                         segment, so large packets steered here are lost. Make them \
                         equal."
                    ),
                ),
                None => add("MTU", State::Ok, format!("{uplink} has {mtu}.")),
            }
        }
        let conditions = facts.status.iter().flat_map(|status| &status.conditions);
        if let Some(full) = find(conditions, HAS_ROOM, None).filter(|room| !is_true(room)) {
            add("maps", State::Warning, full.message.clone());
        }
    }

    fn largest_mtu<'a>(
        &self,
        link: &Link,
        wires: &'a BTreeMap<String, Result<Wire>>,
    ) -> Option<(u32, &'a String)> {
        let own = segment(link)?;
        let mtu = |(node, wire): (&'a String, &Result<Wire>)| {
            let peer = self.uplinks(node).find(|other| segment(other) == Some(own))?;
            Some((*wire.as_ref().ok()?.mtu.get(&peer.name)?, node))
        };
        wires.iter().filter_map(mtu).max()
    }

    fn check_rivals(&self, wires: &BTreeMap<String, Result<Wire>>, findings: &mut Findings) {
        let (addresses, mut is_clean) = (self.own_addresses(), true);
        let asked = &addresses[..addresses.len().min(MOST_ADDRESSES_ASKED_FOR)];
        for public_ip in asked {
            let Ok(ip) = public_ip.spec.address.parse() else { continue };
            let holder = public_ip.holder();
            let is_the_holders = |mac: &&String| {
                holder.is_some_and(|node| {
                    self.uplinks(node).any(|link| link.mac.eq_ignore_ascii_case(mac))
                })
            };
            let answers =
                wires.values().flatten().filter_map(|wire| wire.answers.get(&ip)).flatten();
            let rivals: BTreeSet<_> =
                answers.filter(|mac| !is_the_holders(mac)).map(|mac| self.owner_of(mac)).collect();
            if !rivals.is_empty() {
                is_clean = false;
                let detail = format!(
                    "{} answers for {ip} too. Stop it, or take the address out of its pool.",
                    join(rivals)
                );
                findings.add("rival announcer", State::Broken, detail);
            }
        }
        if is_clean && !asked.is_empty() && wires.values().any(Result::is_ok) {
            findings.add(
                "rival announcer",
                State::Ok,
                format!(
                    "None answers for the {} of {} addresses that were asked for.",
                    asked.len(),
                    addresses.len()
                ),
            );
        }
    }

    fn owner_of(&self, mac: &str) -> String {
        let node = self.facts.iter().find(|(_, facts)| {
            facts.spec.links.iter().any(|link| link.mac.eq_ignore_ascii_case(mac))
        });
        node.map_or(mac.into(), |(node, _)| format!("{mac} (something on {node})"))
    }
}

fn segment(link: &Link) -> Option<ipnet::IpNet> {
    link.addresses.iter().flat_map(|text| text.parse::<ipnet::IpNet>()).map(|net| net.trunc()).min()
}
