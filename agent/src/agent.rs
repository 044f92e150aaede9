//! One turn of the agent: bring hooks, maps and announcements in line with what is known now.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use lodestone_ebpf::Note;
use lodestone_proto::agent::{Ack, Facts, PortDemand, Problem};
use lodestone_proto::succession::is_lost;
use tokio::sync::watch;

use crate::attract::{Announcer, Place};
use crate::controller::{Delivery, Replies};
use crate::datapath::{self, Hook, Hooks};
use crate::host::Host;
use crate::liveness::{self, View};
use crate::metrics::Status;
use crate::next_hops::NextHops;
use crate::plan::buckets::NodeId;
use crate::pods::Pods;
use crate::programmer::{Local, Programmer};
use crate::routing::Routing;
use crate::uplinks::Uplinks;

/// Bounds an acknowledgement's size when a limit is passed by far.
const MAX_PROBLEMS: usize = 8192;

pub struct Agent {
    pub node: String,
    pub hooks: Hooks,
    pub uplinks: Uplinks,
    pub pods: Pods,
    pub programmer: Programmer,
    pub announcer: Announcer,
    pub routing: Routing,
    pub status: Arc<Status>,
    pub facts: watch::Sender<Facts>,
    pub liveness: watch::Sender<liveness::Config>,
    pub known: Known,
}

#[derive(Default)]
pub struct Known {
    host: Host,
    links_changed: bool,
    view: View,
    next_hops: NextHops,
    /// The latest revision, and the stream that sent it.
    stream: Option<(u64, Replies)>,
}

impl Agent {
    pub fn on_delivery(&mut self, Delivery { update, replies }: Delivery) {
        self.known.stream = Some((update.revision, replies));
        self.routing.accept(&update);
        self.programmer.accept(update);
    }

    pub fn on_host(&mut self, host: Host) {
        self.known.links_changed |= host.links != self.known.host.links;
        self.known.host = host;
    }

    pub fn on_view(&mut self, view: View) {
        let before = std::mem::replace(&mut self.known.view, view);
        let view = &self.known.view;
        let is_back = |(node, life): (_, &u64)| {
            !is_lost(*life) && before.lives.get(node).is_some_and(|old| old != life)
        };
        // While the segment was split, the router may have learned another node's MAC.
        if view.lives.iter().any(is_back) || (before.isolated && !view.isolated) {
            self.announcer.repeat_all(Instant::now());
        }
    }

    /// Returns whether anything has changed.
    pub fn on_note(&mut self, note: &Note) -> bool {
        if note.kind == Note::VISITOR {
            return self.uplinks.learn_router(&self.known.host, note);
        }
        let blocks = self.programmer.programmed(&note.address).map_or(0, |address| address.blocks);
        if let Some((_, replies)) = &self.known.stream {
            replies.demand(PortDemand { ip: format!("{:?}", note.address), blocks: 2 * blocks });
        }
        false
    }

    /// Tries again what has failed, and looks for what others have changed.
    pub fn check(&mut self) {
        self.uplinks.retry_failures();
        self.programmer.retry_problems();
        self.pods.check(&self.known.host);
        self.known.next_hops.refresh();
    }

    pub fn next_announcement(&self) -> Option<Instant> {
        self.announcer.next_due().filter(|_| !self.known.view.isolated)
    }

    pub fn announce(&mut self) {
        if !self.known.view.isolated {
            self.announcer.send_due(Instant::now());
        }
    }

    pub fn reconcile(&mut self) -> Result<()> {
        let links_changed = std::mem::take(&mut self.known.links_changed);
        let Known { host, view, .. } = &self.known;
        let needed =
            |link: &_| self.programmer.needs(link, links_changed) || self.routing.needs(link);
        self.uplinks.update(&mut self.hooks, host, needed)?;
        if links_changed {
            self.hooks.forget_all_but(host)?;
        }
        let hooked = self.uplinks.hooked(host);
        let sandboxes = self.pods.prepare(host, &mut self.programmer)?;

        let with_xdp = self.uplinks.hooks().filter(|(_, hook)| **hook == Hook::Xdp);
        let with_xdp: BTreeSet<_> = with_xdp.map(|(index, _)| index).collect();
        let local = Local {
            hooked: hooked.clone(),
            bonds: host.members().filter(|(_, master)| with_xdp.contains(master)).collect(),
            with_xdp,
            links: host.links.keys().copied().collect(),
            own_addresses: host
                .links
                .values()
                .flat_map(|link| &link.addresses)
                .map(|a| a.addr())
                .collect(),
            sandboxes: sandboxes.clone(),
            lives: view.lives.clone(),
            isolated: view.isolated,
        };
        let written = self.programmer.program(local, datapath::now())?;

        let now = Instant::now();
        for (ip, programmed) in &written {
            self.routing.review((*ip).into());
            let link = programmed.as_ref().and_then(|address| address.attraction.link());
            let link = link.and_then(|index| hooked.links.get(&index));
            self.announcer.set(
                *ip,
                link.map(|link| Place { link: link.index, mac: link.mac }),
                now,
            );
        }
        self.announce();
        self.announcer.update_groups();
        self.status.record(written, &hooked);
        if !self.programmer.is_idle() {
            return Ok(());
        }

        if self.uplinks.has_fast_path != self.programmer.has_fast_path() {
            self.uplinks.has_fast_path = self.programmer.has_fast_path();
            return self.reconcile();
        }

        self.pods.finish(&sandboxes, &mut self.hooks, &mut self.programmer);
        if self.programmer.take_peers_changed() {
            let (desired, public) = (self.programmer.desired(), self.programmer.segments());
            publish(&self.liveness, liveness::Config::new(&self.node, desired, &hooked, public));
            let next_hops = NextHops::new(&self.node, desired, &hooked);
            if next_hops != self.known.next_hops {
                next_hops.refresh();
                self.known.next_hops = next_hops;
            }
        }
        self.routing.reconcile(&hooked, |ip| self.programmer.programmed(&ip.into()).is_some());
        self.report(!hooked.links.is_empty());
        Ok(())
    }

    fn report(&mut self, is_hooked: bool) {
        let life = self.known.view.lives.get(&NodeId::of(&self.node)).copied().unwrap_or(0);
        self.programmer.fill().into_iter().for_each(|fill| self.status.set_fill(fill));
        let (links, full_maps) = (self.uplinks.facts(&self.known.host), self.status.full_maps());
        let facts = Facts { links, life, full_maps, ..Facts::default() };
        self.status.set_node(&facts, &self.known.view, is_hooked && self.programmer.is_synced());
        publish(&self.facts, facts);

        let Some((revision, replies)) = &self.known.stream else { return };
        let mut problems: BTreeMap<_, _> =
            self.programmer.problems().iter().take(MAX_PROBLEMS).collect();
        let pod_problem = self.pods.problem();
        let identities = self.programmer.desired().pods.values().flat_map(|pod| &pod.leaves_as);
        problems.extend(identities.filter_map(|ip| Some((ip, pod_problem.as_ref()?))));
        let problem =
            |(ip, why): (_, &String)| Problem { ip: format!("{ip:?}"), message: why.clone() };
        let unheard = &self.known.view.unheard;
        let is_unheard =
            |node: &&String| !unheard.is_empty() && unheard.contains(&NodeId::of(node));
        let nodes = self.programmer.desired().nodes.keys();
        let ack = Ack {
            unheard_nodes: nodes.filter(is_unheard).cloned().collect(),
            revision: *revision,
            sessions: self.routing.report(*revision),
            problems: problems.into_iter().map(problem).collect(),
            taken_over: self.programmer.taken_over().iter().map(|ip| format!("{ip:?}")).collect(),
        };
        publish(&replies.acks, Some(ack));
    }
}

fn publish<T: PartialEq>(channel: &watch::Sender<T>, value: T) {
    if *channel.borrow() != value {
        channel.send_replace(value);
    }
}
