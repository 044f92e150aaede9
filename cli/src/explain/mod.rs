//! `explain`: follows an address from its class to its pods.

mod pods;

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};
use lodestone_api::address::object_name;
use lodestone_api::condition::{ATTACHED, BOUND, READY, find, is_true};
use lodestone_api::{PublicIP, PublicIPClaim, PublicIPClass, PublicIPPeer, PublicIPPhase, Reason};

use crate::cluster::{Cluster, describe, if_allowed, list};
use crate::faults::has_reason;
use crate::findings::{CheckState, Findings};
use crate::output::{Output, join};
use crate::subject::{AddressOrClaim, Found};
use crate::traffic::Sample;
use crate::{agents, wait, workload};

/// The reasons for an unbound claim that lie with its class.
const OF_THE_CLASS: [Reason; 12] = [
    Reason::CannotPin,
    Reason::ClassNotFound,
    Reason::ClassTerminating,
    Reason::Exhausted,
    Reason::InvalidClass,
    Reason::NoDefaultClass,
    Reason::Paused,
    Reason::ProvisionerFailed,
    Reason::SeveralDefaultClasses,
    Reason::UnsupportedProvisioner,
    Reason::WaitingForAgents,
    Reason::WaitingForProvisioner,
];
/// This list and the next two sort the reasons for an attached claim that is not Ready. Any other
/// reason lies with the node or backend that attracts the address.
const OF_BGP: [Reason; 2] = [Reason::NoPeer, Reason::NoSession];
const OF_THE_PODS: [Reason; 4] =
    [Reason::NoAgent, Reason::NoLocalEndpoints, Reason::NoReadyEndpoints, Reason::PortsExhausted];
const OF_THE_DATAPATH: [Reason; 2] = [Reason::Delegating, Reason::NodeProblem];

const NEEDS_ADMIN: &str = "Only an admin can see this.";

#[derive(clap::Args)]
pub struct Explain {
    #[arg(value_name = "ADDRESS|CLAIM")]
    subject: AddressOrClaim,
    #[command(flatten)]
    output: Output,
}

impl Explain {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let mut findings = Findings::default();
        match self.subject.find(cluster).await? {
            (cluster, Found::Claim(claim)) => {
                Explanation { cluster: &cluster, claim: &claim, findings: &mut findings }
                    .follow()
                    .await?
            }
            (_, Found::Unclaimed(public_ip)) => {
                let why = public_ip.status.as_ref().and_then(|status| status.message.as_deref());
                let detail = format!(
                    "No claim has it: it is {:?}. {}",
                    public_ip.phase(),
                    why.unwrap_or_default()
                );
                findings.add("claim", CheckState::Broken, detail);
            }
        }
        findings.report(self.output)
    }
}

struct Explanation<'a> {
    cluster: &'a Cluster,
    claim: &'a PublicIPClaim,
    findings: &'a mut Findings,
}

impl Explanation<'_> {
    /// Checks each link from the class to the pods. Stops early if the claim is not bound or not
    /// attached, because the later checks would have nothing to look at.
    async fn follow(&mut self) -> Result<()> {
        let class = self.class().await?;
        let bound = wait::condition(self.claim, BOUND);
        if self.findings.first_broken().is_none() {
            self.findings
                .add_outcome("claim", bound.clone().map(|()| wait::message(self.claim, BOUND)));
        }
        if bound.is_err() {
            return Ok(());
        }
        let public_ips = self.addresses().await?;
        if !self.attachment().await? {
            return Ok(());
        }
        let is_ours = class.as_ref().is_none_or(PublicIPClass::is_ours);
        self.attraction(is_ours, public_ips.as_deref());
        if let Some(fault) = self.blamed_on(READY, &OF_THE_DATAPATH) {
            self.findings.add("datapath", CheckState::Broken, fault);
        }
        self.sessions(class.as_ref()).await?;
        self.endpoints().await?;
        if is_ours { self.drops().await } else { Ok(()) }
    }

    /// The message of the claim's condition, if it has one of these reasons.
    fn blamed_on(&self, type_: &str, reasons: &[Reason]) -> Option<String> {
        let condition = self.claim.condition(type_).filter(|c| has_reason(c, reasons))?;
        Some(condition.message.clone())
    }

    async fn class(&mut self) -> Result<Option<PublicIPClass>> {
        let name = self.claim.spec.class_name.as_deref();
        if let Some(fault) = self.blamed_on(BOUND, &OF_THE_CLASS) {
            self.findings.add("class", CheckState::Broken, fault);
            return Ok(None);
        }
        let Some(name) = name else { return Ok(None) };
        let class = if_allowed(self.cluster.all::<PublicIPClass>().get_opt(name).await)?.flatten();
        match class
            .as_ref()
            .and_then(|class| class.condition(READY))
            .filter(|ready| !is_true(ready))
        {
            Some(closed) => self.findings.add("class", CheckState::Warning, &closed.message),
            None => self.findings.add("class", CheckState::Ok, name),
        }
        Ok(class)
    }

    async fn addresses(&mut self) -> Result<Option<Vec<PublicIP>>> {
        let mut all = Vec::new();
        for ip in self.claim.addresses() {
            let Some(public_ip) =
                if_allowed(self.cluster.all::<PublicIP>().get(&object_name(ip)).await)?
            else {
                return Ok(None);
            };
            if public_ip.phase() == PublicIPPhase::Conflict {
                let why = public_ip.status.as_ref().and_then(|status| status.message.as_deref());
                self.findings.add(
                    "address",
                    CheckState::Broken,
                    format!("{ip}: {}", why.unwrap_or_default()),
                );
            }
            all.push(public_ip);
        }
        Ok(Some(all))
    }

    async fn attachment(&mut self) -> Result<bool> {
        let attached = workload::attached(self.claim);
        let mut refusals = Vec::new();
        for asking in workload::naming(self.cluster, &self.claim.name_any()).await? {
            if !attached.contains(&asking) {
                refusals.extend(
                    asking.refusal(self.cluster).await?.map(|why| format!("{asking}: {why}")),
                );
            }
        }
        let own = wait::message(self.claim, ATTACHED);
        if attached.is_empty() {
            self.findings.add(
                "attachment",
                CheckState::Broken,
                refusals.into_iter().next().unwrap_or(own),
            );
            return Ok(false);
        }
        self.findings.add("attachment", CheckState::Ok, own);
        refusals
            .into_iter()
            .for_each(|why| self.findings.add("attachment", CheckState::Warning, why));
        Ok(true)
    }

    fn attraction(&mut self, is_ours: bool, public_ips: Option<&[PublicIP]>) {
        let nodes = self.claim.status.as_ref().map_or(&[][..], |status| &status.nodes);
        let is_anothers_fault = self
            .blamed_on(READY, &[&OF_BGP[..], &OF_THE_PODS, &OF_THE_DATAPATH].concat())
            .is_some();
        let check = if is_ours { "attracting node" } else { "backend" };
        match wait::condition(self.claim, READY) {
            Err(why) if !is_anothers_fault => self.findings.add(check, CheckState::Broken, why),
            _ if nodes.is_empty() && is_ours && is_anothers_fault => {
                self.findings.add(check, CheckState::Unknown, "None yet.")
            }
            _ if nodes.is_empty() => {
                self.findings.add("backend", CheckState::Ok, "It reports the address.")
            }
            _ => self.findings.add(check, CheckState::Ok, join(nodes)),
        }
        let Some(public_ips) = public_ips else {
            return self.findings.add("standby", CheckState::Unknown, NEEDS_ADMIN);
        };
        for (address, failover) in public_ips
            .iter()
            .filter_map(|one| Some((&one.spec.address, one.status.as_ref()?.failover.as_ref()?)))
        {
            match &failover.standbys[..] {
                [] => self.findings.add(
                    "standby",
                    CheckState::Warning,
                    format!("{address} has none. Let the class's nodeSelector match another node."),
                ),
                standbys => self.findings.add(
                    "standby",
                    CheckState::Ok,
                    format!("{address}: {}", join(standbys.iter().map(|one| &one.node))),
                ),
            }
        }
    }

    async fn sessions(&mut self, class: Option<&PublicIPClass>) -> Result<()> {
        let mut fault = self.blamed_on(READY, &OF_BGP);
        let is_broken = fault.is_some();
        if let Some(bgp) = class
            .filter(|class| class.is_ours())
            .and_then(|class| class.spec.parameters.bgp.as_ref())
        {
            let selector = Selector::try_from(bgp.peer_selector.clone().unwrap_or_default())?;
            let peers =
                if_allowed(list(&self.cluster.all::<PublicIPPeer>()).await)?.unwrap_or_default();
            for peer in peers.iter().filter(|peer| selector.matches(peer.labels())) {
                let conditions = peer.status.iter().flat_map(|status| &status.conditions);
                let Some(ready) = find(conditions, READY, peer.metadata.generation) else {
                    continue;
                };
                let state = match (is_true(ready), is_broken) {
                    (true, _) => CheckState::Ok,
                    (false, false) => CheckState::Warning,
                    (false, true) => CheckState::Broken,
                };
                // A broken peer's message is nearer to the cause, so it replaces the claim's.
                fault.take_if(|_| state == CheckState::Broken);
                self.findings.add(
                    "BGP sessions",
                    state,
                    format!("{}: {}", peer.name_any(), ready.message),
                );
            }
        }
        fault
            .into_iter()
            .for_each(|why| self.findings.add("BGP sessions", CheckState::Broken, why));
        Ok(())
    }

    async fn endpoints(&mut self) -> Result<()> {
        let mut details = Vec::from_iter(self.blamed_on(READY, &OF_THE_PODS));
        let mut state = if details.is_empty() { CheckState::Ok } else { CheckState::Broken };
        for one in workload::attached(self.claim) {
            let summary = pods::behind(self.cluster, &one).await?;
            if summary.is_err() && state == CheckState::Ok {
                state = CheckState::Warning;
            }
            let (Ok(words) | Err(words)) = summary;
            details.push(format!("{one} {words}."));
        }
        self.findings.add("endpoints", state, details.join(" "));
        Ok(())
    }

    async fn drops(&mut self) -> Result<()> {
        let (state, detail) = match if_allowed(agents::pods(self.cluster, "agent").await)? {
            None => (CheckState::Unknown, NEEDS_ADMIN.into()),
            Some(agents) => self
                .count_drops(&agents)
                .await
                .unwrap_or_else(|error| (CheckState::Unknown, describe(&error))),
        };
        self.findings.add("drops", state, detail);
        Ok(())
    }

    async fn count_drops(&self, agents: &[Pod]) -> Result<(CheckState, String)> {
        let (addresses, earlier) =
            (self.claim.addresses(), Sample::take(self.cluster, agents).await?);
        let total: u64 =
            addresses.iter().map(|ip| earlier.total(*ip, |counts| counts.dropped_packets)).sum();
        if total == 0 {
            return Ok((CheckState::Ok, "None.".into()));
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        let sample = Sample::take(self.cluster, agents).await?;
        let rate: f64 =
            addresses.iter().map(|ip| sample.rates(&earlier, *ip).dropped_packets).sum();
        let reasons = join(sample.drops(&earlier).keys());
        Ok(match rate > 0.0 {
            true => (
                CheckState::Warning,
                format!("{:.0} a second now. The nodes are dropping for: {reasons}.", rate.ceil()),
            ),
            false => (
                CheckState::Ok,
                format!("{total} since it was claimed, and none in the last second."),
            ),
        })
    }
}
