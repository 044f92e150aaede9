//! Telling the controller the node's facts, and which addresses it cannot fully serve.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use lodestone_ebpf::{Ip, Mac};
use lodestone_proto::agent::{Ack, Facts, Problem, Rival};

use super::{Agent, publish};
use crate::plan::NodeId;
use crate::status::faults::{Fault, Subject};

/// Bounds the size of an acknowledgement, even when a node fails for every address.
const MAX_PROBLEMS: usize = 8192;

impl Agent {
    /// Lasting faults come first, as they are the likelier cause of the passing ones.
    fn faults(&mut self) -> Vec<(Subject, Fault)> {
        let name = |link| self.observed.host.links.get(&link).map(|link| link.name.clone());
        let foreign = self.uplinks.behind_foreign_xdp().filter_map(name);
        let mut faults: Vec<_> =
            foreign.map(|link| (Subject::Node, Fault::ForeignXdp { link })).collect();
        faults.extend(self.programmer.failures().map(|(link, why)| {
            (link.map_or(Subject::Node, Subject::Pod), Fault::NotWritten(why.clone()))
        }));
        faults.extend(self.pods.faults().map(|fault| (Subject::Identities, fault)));
        faults.extend(self.observed.faults.recent(Instant::now()));
        faults
    }

    fn addresses_of(&self, subject: Subject) -> Vec<Ip> {
        let pods = &self.programmer.desired().pods;
        let identities = pods.values().flat_map(|pod| &pod.leaves_as).copied();
        match subject {
            Subject::Node => self.programmer.served_here().copied().collect(),
            Subject::Identities => identities.collect(),
            Subject::Pod(link) => {
                let pod = self.pods.uid_on(link).and_then(|uid| pods.get(uid));
                pod.map(|pod| pod.leaves_as.clone()).unwrap_or_default()
            }
        }
    }

    pub(super) fn report(&mut self, is_hooked: bool) {
        let incarnation =
            self.observed.view.incarnations.get(&NodeId::of(&self.node)).copied().unwrap_or(0);
        self.programmer.fill().into_iter().for_each(|fill| self.status.set_fill(fill));
        let (links, full_maps) = (self.uplinks.facts(&self.observed.host), self.status.full_maps());
        let faults = self.faults();
        let of_the_node = faults.iter().filter(|(subject, _)| !matches!(subject, Subject::Pod(_)));
        let facts = Facts {
            links,
            incarnation,
            full_maps,
            pod_network: self.pods.network(),
            pod_ranges: self.programmer.pod_ranges().iter().map(ToString::to_string).collect(),
            faults: of_the_node.map(|(_, fault)| fault.to_string()).collect(),
        };
        self.status.set_node(&facts, &self.observed.view, is_hooked && self.programmer.is_synced());
        publish(&self.facts, facts);

        let Some((revision, replies)) = &self.observed.stream else { return };
        let own = self.programmer.problems().iter().map(|(ip, why)| (*ip, why.clone()));
        let from_faults = faults.iter().flat_map(|(subject, fault)| {
            self.addresses_of(*subject).into_iter().map(|ip| (ip, fault.to_string()))
        });
        let mut problems = BTreeMap::new();
        for (ip, why) in from_faults.chain(own).take(MAX_PROBLEMS) {
            problems.entry(ip).or_insert(why);
        }
        let problem =
            |(ip, message): (Ip, _)| Problem { ip: IpAddr::from(ip).to_string(), message };
        let unheard = &self.observed.view.unheard;
        let is_unheard =
            |node: &&String| !unheard.is_empty() && unheard.contains(&NodeId::of(node));
        let nodes = self.programmer.desired().nodes.keys();
        let rival = |(ip, mac): (&Ip, &Mac)| Rival {
            ip: IpAddr::from(*ip).to_string(),
            mac: mac.to_string(),
        };
        let ack = Ack {
            oldest_pending_check: self.conflicts.oldest_pending().unwrap_or(0),
            rivals: self.conflicts.rivals().iter().take(MAX_PROBLEMS).map(rival).collect(),
            unheard_nodes: nodes.filter(is_unheard).cloned().collect(),
            revision: *revision,
            sessions: self.routing.report(*revision),
            problems: problems.into_iter().map(problem).collect(),
            taken_over: self
                .programmer
                .taken_over()
                .iter()
                .map(|ip| IpAddr::from(*ip).to_string())
                .collect(),
        };
        publish(&replies.acks, Some(ack));
    }
}
