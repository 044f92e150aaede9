//! This node's pods: which link belongs to which pod, and letting each start once its link is safe.
//!
//! ```text
//! runtime ─▶ our hook ─▶ admission ─▶ controller: has it an identity?
//!                            └──────▶ the agent's loop: write its entries and rules, hook its link
//! ```

mod admission;
mod events;
mod guard;
mod hook_calls;
mod install;
mod masquerade;
mod options;
mod registry;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Instant, SystemTime};

use anyhow::Result;
use lodestone_cni::Settings;
use lodestone_ebpf::DropReason;
use lodestone_netfilter::table::Dropped;
use lodestone_proto::agent::classification::Verdict;
use tokio::sync::mpsc;

pub use self::events::Event;
use self::events::{Admission, watch_dirs};
use self::guard::Guard;
use self::hook_calls::{Evidence, HookCalls};
use self::install::Installer;
use self::masquerade::MasqueradeExemption;
pub use self::options::PodOptions;
use self::registry::Registry;
use crate::controller::Classifier;
use crate::datapath::{self, Hooks};
use crate::host::Host;
use crate::plan::Sandboxes;
use crate::programmer::{PodState, Programmer};
use crate::status::Status;
use crate::status::faults::{Fault, Faults, Subject};

pub struct Pods {
    registry: Registry,
    guard: Guard,
    installer: Installer,
    calls: HookCalls,
    evidence: Evidence,
    exemption: MasqueradeExemption,
    classifier: Classifier,
    events: mpsc::Sender<Event>,
    starting: Vec<Admission>,
    /// The pod links with our programs, and whether each also has the one for packets into the pod.
    hooked: BTreeMap<u32, bool>,
    /// Whether each link has a TC program that is not ours, as of the last check.
    other_programs: BTreeMap<u32, bool>,
    /// The withheld pods that the controller has been asked about.
    asked: BTreeSet<String>,
    /// The name of the newest pod's network, and of the overlay's link.
    network: String,
}

impl Pods {
    pub fn start(
        options: &PodOptions,
        pin_dir: &Path,
        classifier: Classifier,
        events: mpsc::Sender<Event>,
    ) -> Result<Self> {
        let state_dir = options.state_dir.clone();
        let guard = Guard::open(&state_dir)?;
        let listener = admission::listen(&state_dir)?;
        tokio::spawn(admission::serve(listener, classifier.clone(), events.clone()));
        let settings = Settings { state_dir, maps_dir: datapath::maps_dir(pin_dir) };
        let mut installer = Installer::new(options.directories.clone(), settings);
        if options.directories.cni_conf_dir.is_some() {
            watch_dirs(installer.watched(), || Event::InstallChanged, events.clone())?;
            watch_dirs([&*options.cni_results_dir], || Event::RecordsChanged, events.clone())?;
        }
        // Install the hook before `HookCalls` starts its clock, or an earlier pod would seem to
        // have skipped it.
        installer.update(None, false);
        Ok(Self {
            registry: Registry::new(options.cni_results_dir.clone()),
            guard,
            installer,
            calls: HookCalls::open(&options.state_dir)?,
            evidence: Evidence::default(),
            exemption: MasqueradeExemption::default(),
            classifier,
            events,
            starting: Vec::new(),
            hooked: BTreeMap::new(),
            other_programs: BTreeMap::new(),
            asked: BTreeSet::new(),
            network: String::new(),
        })
    }

    pub fn on_event(&mut self, event: Event, host: &Host, programmer: &mut Programmer) {
        match event {
            Event::Starting(admission) => self.starting.push(admission),
            Event::Released(uid) => programmer.release(uid),
            Event::Flushed(outcome) => self.exemption.on_flushed(outcome, programmer),
            Event::RecordsChanged => self.registry.read_records(host),
            Event::InstallChanged => self.installer.try_again(),
        }
    }

    /// Rechecks whatever other programs may have changed, and records the faults that it finds.
    pub fn check(
        &mut self,
        host: &Host,
        programmer: &Programmer,
        faults: &mut Faults,
        status: &Status,
    ) {
        self.registry.read_records(host);
        self.evidence = self.calls.evidence(&self.registry, SystemTime::now());
        self.calls.sweep(&self.registry, SystemTime::now());
        if let Some(newest) = self.registry.records().max_by_key(|record| record.written) {
            let overlays = host.links.values().filter(|link| link.is_overlay && link.up);
            let overlay = overlays.map(|link| format!(", over {}", link.name)).next();
            self.network = newest.network.clone() + &overlay.unwrap_or_default();
        }
        if self.installer.fault.is_some() {
            self.installer.try_again();
        }
        self.asked.clear();
        self.other_programs.clear();

        let now = Instant::now();
        if self.exemption.check() {
            faults.record(Subject::Identities, Fault::RulesRemoved, now);
        }
        for Dropped { pod, reason, packets } in self.exemption.take_dropped() {
            status.count_drops(reason, packets);
            // The rules drop as masqueraded only connections from before the pod had its identity.
            let fault = self.fault_for(reason).filter(|fault| *fault != Fault::Masqueraded);
            if let Some((link, fault)) = programmer.link_of_pod(pod).zip(fault) {
                faults.record(Subject::Pod(link), fault, now);
            }
        }
    }

    /// The fault that a pod's dropped packet shows, if any.
    pub fn fault_for(&self, reason: DropReason) -> Option<Fault> {
        match reason {
            DropReason::UnhookedLink => Some(Fault::UnhookedLink),
            DropReason::Proxied => Some(Fault::Proxied),
            DropReason::Masqueraded if self.exemption.is_settled() => Some(Fault::Masqueraded),
            _ => None,
        }
    }

    /// Why pods on this node cannot be trusted to leave as their identities.
    pub fn faults(&self) -> impl Iterator<Item = Fault> + use<> {
        let not_called = self.evidence.ignores_the_hook.then_some(Fault::HookNotCalled);
        let no_rules = self.exemption.failure().cloned().map(Fault::RulesNotInstalled);
        let hook = self.installer.fault.clone();
        let not_called = not_called.filter(|_| hook != Some(Fault::HookOff));
        not_called.into_iter().chain(hook).chain(no_rules)
    }

    pub fn uid_on(&self, link: u32) -> Option<&String> {
        self.registry.pod_on(link).map(|pod| &pod.uid)
    }

    /// What this node has seen of its CNI.
    pub fn network(&self) -> String {
        self.network.clone()
    }

    /// Returns this node's pods. Call it before the maps are written.
    pub fn prepare(
        &mut self,
        host: &Host,
        hooks: &Hooks,
        programmer: &mut Programmer,
    ) -> Result<Sandboxes> {
        self.starting.retain(|admission| !admission.state.is_closed());
        self.starting.iter().for_each(|admission| self.registry.learn(&admission.pod, host));
        if programmer.is_synced() {
            let changed = programmer.take_guard_changes();
            self.guard.set(&programmer.desired().guarded_namespaces, changed)?;
        }
        self.installer.update(programmer.runtime(), self.evidence.ignores_nri);
        let has_other_programs = |link| {
            *self.other_programs.entry(link).or_insert_with(|| hooks.has_other_programs(link))
        };
        Ok(self.registry.sandboxes(host, has_other_programs))
    }

    /// Hooks the pods' links and admits waiting pods. Call it after the maps are written, so that
    /// no program acts on what an earlier pod left in them.
    pub fn finish(
        &mut self,
        sandboxes: &Sandboxes,
        hooks: &mut Hooks,
        programmer: &mut Programmer,
    ) {
        self.exemption.update(programmer, &self.events);
        self.hooked.retain(|link, _| sandboxes.contains_key(link));
        for (link, sandbox) in sandboxes {
            // Offload would skip the link's other programs, and with them the CNI's policy.
            let may_offload = programmer.has_fast_path() && !sandbox.has_other_programs;
            let both_ways = may_offload || programmer.is_gateway(*link, &sandbox.pod.uid);
            if self.hooked.get(link) != Some(&both_ways) {
                match hooks.attach_to_pod(*link, both_ways) {
                    Ok(()) => drop(self.hooked.insert(*link, both_ways)),
                    // Most likely the pod has just gone.
                    Err(error) => tracing::debug!(pod = sandbox.pod.name, "{error:#}"),
                }
            }
        }
        self.ask_about_withheld(programmer);

        for Admission { pod, state } in &self.starting {
            let link =
                sandboxes.iter().find(|(link, s)| s.pod == *pod && self.hooked.contains_key(link));
            let found = link.map(|(link, _)| programmer.pod_state(*link));
            let is_safe = |found: &PodState| {
                *found == PodState::Ordinary || self.exemption.failure().is_none()
            };
            state.send_replace(found.filter(is_safe));
        }
    }

    fn ask_about_withheld(&mut self, programmer: &Programmer) {
        let withheld = programmer.withheld();
        self.asked.retain(|uid| withheld.iter().any(|pod| pod.uid == *uid));
        for pod in withheld.into_iter().filter(|pod| self.asked.insert(pod.uid.clone())) {
            let (pod, classifier, events) =
                (pod.clone(), self.classifier.clone(), self.events.clone());
            tokio::spawn(async move {
                if classifier.classify(&pod).await == Some(Verdict::Ordinary) {
                    // Sending fails only if the agent is stopping.
                    let _ = events.send(Event::Released(pod.uid)).await;
                }
            });
        }
    }
}
