//! One turn of the agent: bring hooks, maps and announcements in line with what is known now.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use lodestone_ebpf::{DropReason, Ip, Notification};
use lodestone_failover::succession::is_lost;
use lodestone_proto::agent::{Ack, Facts, PortDemand, Problem};
use tokio::sync::watch;

use crate::attract::{Announcer, Place};
use crate::controller::{Delivery, Replies};
use crate::datapath::{self, Displaced, Hook, Hooks};
use crate::faults::{Fault, Faults, Subject};
use crate::host::Host;
use crate::liveness::{self, View};
use crate::metrics::Status;
use crate::next_hops::NextHops;
use crate::plan::buckets::NodeId;
use crate::pods::{self, Pods};
use crate::programmer::{LocalState, Programmer};
use crate::routing::Routing;
use crate::uplinks::Uplinks;

/// Bounds an acknowledgement's size when a limit is passed by far.
const MAX_PROBLEMS: usize = 8192;
/// Any pod can cause drops, and must not keep the agent busy by that.
const INSPECT_AT_MOST_EVERY: Duration = Duration::from_millis(500);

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
    faults: Faults,
    inspected: Option<Instant>,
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

    pub fn on_pod_event(&mut self, event: pods::Event) {
        self.pods.take(event, &self.known.host, &mut self.programmer);
    }

    pub fn on_view(&mut self, view: View) {
        let before = std::mem::replace(&mut self.known.view, view);
        let view = &self.known.view;
        let is_back = |(node, incarnation): (_, &u64)| {
            !is_lost(*incarnation)
                && before.incarnations.get(node).is_some_and(|old| old != incarnation)
        };
        // While the segment was split, the router may have learned another node's MAC.
        if view.incarnations.iter().any(is_back) || (before.isolated && !view.isolated) {
            self.announcer.repeat_all(Instant::now());
        }
    }

    /// Returns whether anything has changed.
    pub fn on_note(&mut self, note: &Notification) -> bool {
        if note.kind == Notification::UNKNOWN_ROUTER {
            return self.uplinks.learn_router(&self.known.host, note);
        }
        if note.kind == Notification::UNTRANSLATED {
            return self.on_untranslated(note);
        }
        let blocks = self.programmer.programmed(&note.address).map_or(0, |address| address.blocks);
        if let Some((_, replies)) = &self.known.stream {
            replies.demand(PortDemand { ip: format!("{:?}", note.address), blocks: 2 * blocks });
        }
        false
    }

    /// Such a drop may be the first sign that another program has changed our hooks or rules.
    fn on_untranslated(&mut self, note: &Notification) -> bool {
        let now = Instant::now();
        let is_due = self.known.inspected.is_none_or(|then| now > then + INSPECT_AT_MOST_EVERY);
        if is_due {
            self.inspect(now);
        }
        let fault = DropReason::ALL.get(note.reason as usize).and_then(|why| self.pods.blame(*why));
        let is_news =
            fault.is_some_and(|fault| self.known.faults.saw(Subject::Pod(note.link), fault, now));
        is_due || is_news
    }

    /// Looks for what other programs have done to our hooks and rules.
    fn inspect(&mut self, now: Instant) {
        let Known { host, faults, inspected, .. } = &mut self.known;
        *inspected = Some(now);
        for Displaced { link, is_restored } in self.hooks.keep_first(now) {
            let Some(name) = host.links.get(&link).map(|link| link.name.clone()) else { continue };
            let is_an_uplink = self.uplinks.hooks().any(|(uplink, _)| uplink == link);
            let subject = if is_an_uplink { Subject::Node } else { Subject::Pod(link) };
            faults.saw(subject, Fault::ForeignTc { link: name, is_restored }, now);
        }
        self.pods.check(host, &self.programmer, faults, &self.status);
    }

    /// Tries again what has failed, and looks for what others have changed.
    pub fn check(&mut self) {
        self.uplinks.try_again();
        self.programmer.retry();
        self.inspect(Instant::now());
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
        let sandboxes = self.pods.prepare(host, &self.hooks, &mut self.programmer)?;

        let with_xdp = self.uplinks.hooks().filter(|(_, hook)| **hook == Hook::Xdp);
        let with_xdp: BTreeSet<_> = with_xdp.map(|(index, _)| index).collect();
        let local = LocalState {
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
            routes: host.routes.clone(),
            plain_links: host.links.values().filter(|l| !l.is_overlay).map(|l| l.index).collect(),
            sandboxes: sandboxes.clone(),
            incarnations: view.incarnations.clone(),
            isolated: view.isolated,
        };
        let written = self.programmer.program(local, datapath::now());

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

        if self.uplinks.needs_tc != self.programmer.needs_tc() {
            self.uplinks.needs_tc = self.programmer.needs_tc();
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

    /// Those that last come first, as they are the likelier cause of the others.
    fn faults(&mut self) -> Vec<(Subject, Fault)> {
        let name = |link| self.known.host.links.get(&link).map(|link| link.name.clone());
        let foreign = self.uplinks.behind_foreign_xdp().filter_map(name);
        let mut faults: Vec<_> =
            foreign.map(|link| (Subject::Node, Fault::ForeignXdp { link })).collect();
        faults.extend(self.programmer.failures().map(|(link, why)| {
            (link.map_or(Subject::Node, Subject::Pod), Fault::NotWritten(why.clone()))
        }));
        faults.extend(self.pods.faults().map(|fault| (Subject::Identities, fault)));
        faults.extend(self.known.faults.recent(Instant::now()));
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

    fn report(&mut self, is_hooked: bool) {
        let incarnation =
            self.known.view.incarnations.get(&NodeId::of(&self.node)).copied().unwrap_or(0);
        self.programmer.fill().into_iter().for_each(|fill| self.status.set_fill(fill));
        let (links, full_maps) = (self.uplinks.facts(&self.known.host), self.status.full_maps());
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
        self.status.set_node(&facts, &self.known.view, is_hooked && self.programmer.is_synced());
        publish(&self.facts, facts);

        let Some((revision, replies)) = &self.known.stream else { return };
        let own = self.programmer.problems().iter().map(|(ip, why)| (*ip, why.clone()));
        let from_faults = faults.iter().flat_map(|(subject, fault)| {
            self.addresses_of(*subject).into_iter().map(|ip| (ip, fault.to_string()))
        });
        let mut problems = BTreeMap::new();
        for (ip, why) in from_faults.chain(own).take(MAX_PROBLEMS) {
            problems.entry(ip).or_insert(why);
        }
        let problem = |(ip, message)| Problem { ip: format!("{ip:?}"), message };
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
