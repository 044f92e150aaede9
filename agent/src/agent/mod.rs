//! One turn of the event loop: take in an event, then bring hooks, maps and announcements in line.

mod next_hops;
mod report;
mod uplinks;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use lodestone_ebpf::{DropReason, Notification};
use lodestone_failover::succession::is_lost;
use lodestone_proto::agent::{Facts, PortDemand};
use tokio::sync::watch;

use self::next_hops::TunnelNextHops;
pub use self::uplinks::{HookChoice, Uplinks};
use crate::attract::{Announcer, AnnouncingLink};
use crate::conflicts::{self, ConflictDetector};
use crate::controller::{Delivery, Replies};
use crate::datapath::{self, AttachedHook, Displaced, Hooks};
use crate::host::Host;
use crate::liveness::{self, View};
use crate::pods::{self, Pods};
use crate::programmer::{LocalState, Programmer};
use crate::routing::Routing;
use crate::source_filter::SourceFilters;
use crate::status::Status;
use crate::status::faults::{Fault, Faults, Subject};

/// A drop prompts a check for tampering. Any pod can cause drops, so the checks are rate-limited.
const CHECK_AT_MOST_EVERY: Duration = Duration::from_millis(500);

pub struct Agent {
    pub node: String,
    pub hooks: Hooks,
    pub uplinks: Uplinks,
    pub pods: Pods,
    pub programmer: Programmer,
    pub announcer: Announcer,
    pub conflicts: ConflictDetector,
    pub source_filters: SourceFilters,
    pub routing: Routing,
    pub status: Arc<Status>,
    pub facts: watch::Sender<Facts>,
    pub liveness: watch::Sender<liveness::ProbeConfig>,
    pub observed: Observed,
}

#[derive(Default)]
pub struct Observed {
    host: Host,
    links_changed: bool,
    view: View,
    next_hops: TunnelNextHops,
    faults: Faults,
    checked_at: Option<Instant>,
    /// The latest revision from the controller, and the stream to acknowledge it on.
    stream: Option<(u64, Replies)>,
}

impl Agent {
    pub fn on_delivery(&mut self, Delivery { update, replies }: Delivery) {
        self.observed.stream = Some((update.revision, replies));
        self.routing.accept(&update);
        self.programmer.accept(update);
    }

    pub fn on_host(&mut self, host: Host) {
        self.observed.links_changed |= host.links != self.observed.host.links;
        self.observed.host = host;
    }

    pub fn on_pod_event(&mut self, event: pods::Event) {
        self.pods.on_event(event, &self.observed.host, &mut self.programmer);
    }

    pub fn on_view(&mut self, view: View) {
        let before = std::mem::replace(&mut self.observed.view, view);
        let view = &self.observed.view;
        let is_back = |(node, incarnation): (_, &u64)| {
            !is_lost(*incarnation)
                && before.incarnations.get(node).is_some_and(|old| old != incarnation)
        };
        // While the segment was split, the router may have learned another node's MAC.
        if view.incarnations.iter().any(is_back) || (before.isolated && !view.isolated) {
            self.announcer.repeat_all(Instant::now());
        }
    }

    /// Returns whether the agent must reconcile.
    pub fn on_notification(&mut self, notification: &Notification) -> bool {
        if notification.kind == Notification::UNKNOWN_ROUTER {
            return self.uplinks.learn_router(&self.observed.host, notification);
        }
        if notification.kind == Notification::SOURCE_TEST {
            self.source_filters.on_answer(notification.link, notification.address);
            return false;
        }
        if notification.kind == Notification::UNTRANSLATED {
            return self.on_untranslated(notification);
        }
        let blocks =
            self.programmer.programmed(&notification.address).map_or(0, |address| address.blocks);
        if let Some((_, replies)) = &self.observed.stream {
            replies.demand(PortDemand {
                ip: IpAddr::from(notification.address).to_string(),
                blocks: 2 * blocks,
            });
        }
        false
    }

    /// An untranslated packet may be the first sign that another program has changed our hooks or
    /// rules.
    fn on_untranslated(&mut self, notification: &Notification) -> bool {
        let now = Instant::now();
        let is_due = self.observed.checked_at.is_none_or(|then| now > then + CHECK_AT_MOST_EVERY);
        if is_due {
            self.detect_tampering(now);
        }
        let fault = DropReason::ALL
            .get(notification.reason as usize)
            .and_then(|why| self.pods.fault_for(*why));
        let is_new = fault.is_some_and(|fault| {
            self.observed.faults.record(Subject::Pod(notification.link), fault, now)
        });
        is_due || is_new
    }

    /// Finds and repairs what other programs have done to our hooks and rules.
    fn detect_tampering(&mut self, now: Instant) {
        let Observed { host, faults, checked_at, .. } = &mut self.observed;
        *checked_at = Some(now);
        for Displaced { link, is_restored } in self.hooks.keep_first(now) {
            let Some(name) = host.links.get(&link).map(|link| link.name.clone()) else { continue };
            let is_an_uplink = self.uplinks.hooks().any(|(uplink, _)| uplink == link);
            let subject = if is_an_uplink { Subject::Node } else { Subject::Pod(link) };
            faults.record(subject, Fault::ForeignTc { link: name, is_restored }, now);
        }
        self.pods.check(host, &self.programmer, faults, &self.status);
    }

    /// The periodic check: retries what has failed, and looks for tampering.
    pub fn check(&mut self) {
        self.uplinks.try_again();
        self.programmer.retry();
        self.detect_tampering(Instant::now());
        self.observed.next_hops.refresh();
    }

    pub fn next_announcement(&self) -> Option<Instant> {
        self.announcer.next_due().filter(|_| !self.observed.view.isolated)
    }

    pub fn announce(&mut self) {
        if !self.observed.view.isolated {
            self.announcer.send_due(Instant::now());
        }
    }

    /// Returns whether the agent must reconcile.
    pub fn test_source_filters(&mut self) -> bool {
        let hooked = self.uplinks.hooked(&self.observed.host);
        self.source_filters.advance(&self.node, self.programmer.desired(), &hooked, Instant::now());
        self.source_filters.filtered() != self.uplinks.filtered
    }

    pub fn reconcile(&mut self) -> Result<()> {
        let links_changed = std::mem::take(&mut self.observed.links_changed);
        let Observed { host, view, .. } = &self.observed;
        let needed =
            |link: &_| self.programmer.needs(link, links_changed) || self.routing.needs(link);
        self.uplinks.update(&mut self.hooks, host, needed)?;
        if links_changed {
            self.hooks.forget_all_but(host)?;
        }
        self.uplinks.filtered = self.source_filters.filtered();
        let hooked = self.uplinks.hooked(host);
        let sandboxes = self.pods.prepare(host, &self.hooks, &mut self.programmer)?;

        let with_xdp = self.uplinks.hooks().filter(|(_, hook)| **hook == AttachedHook::Xdp);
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
            bgp_routers: self.routing.routers(&hooked),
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
                link.map(|link| AnnouncingLink { link: link.index, mac: link.mac }),
                now,
            );
        }
        self.announce();
        self.announcer.update_groups();
        self.status.record(written, &hooked);
        let changed = self.programmer.take_check_changes();
        let (desired, attracted) = (self.programmer.desired(), self.announcer.attracted());
        let inputs = conflicts::Inputs { desired, host: &self.observed.host, attracted };
        self.conflicts.update(changed, &inputs, now);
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
            publish(
                &self.liveness,
                liveness::ProbeConfig::new(&self.node, desired, &hooked, public),
            );
            self.source_filters.test_soon(now);
            let next_hops = TunnelNextHops::new(&self.node, desired, &hooked);
            if next_hops != self.observed.next_hops {
                next_hops.refresh();
                self.observed.next_hops = next_hops;
            }
        }
        self.routing.reconcile(&hooked, |ip| self.programmer.programmed(&ip.into()).is_some());
        self.report(!hooked.links.is_empty());
        Ok(())
    }
}

fn publish<T: PartialEq>(channel: &watch::Sender<T>, value: T) {
    if *channel.borrow() != value {
        channel.send_replace(value);
    }
}
