//! This node's pods: which link is whose, and letting each start once that link is safe.
//!
//! ```text
//! runtime ─▶ our hook ─▶ admission ─▶ controller: has it an identity?
//!                            └──────▶ the agent's loop: write its entries and rules, hook its link
//! ```

mod admission;
mod calls;
mod guard;
mod install;
mod masquerade;
mod registry;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use inotify::{Inotify, WatchMask};
use lodestone_cni::{RESULTS_DIR, Settings};
use lodestone_ebpf::DropReason;
use lodestone_netfilter::table::Dropped;
use lodestone_proto::agent::classification::Verdict;
use tokio::sync::mpsc;

use self::admission::Admission;
use self::calls::{Calls, Evidence};
use self::guard::Guard;
pub use self::install::DIRECTORIES;
use self::install::{Directories, Installer};
use self::masquerade::Exemption;
use self::registry::Registry;
use crate::controller::Classifier;
use crate::datapath::{self, Hooks};
use crate::faults::{Fault, Faults, Subject};
use crate::files;
use crate::host::Host;
use crate::metrics::Status;
use crate::plan::Sandboxes;
use crate::programmer::{PodState, Programmer};

#[derive(Clone, clap::Args)]
#[group(id = "cni")]
pub struct Options {
    #[command(flatten)]
    directories: Directories,
    /// Where the runtime keeps each pod's CNI result.
    #[arg(long, default_value = RESULTS_DIR)]
    cni_results_dir: PathBuf,
    /// Shared with the runtime's hook, so it must have the same path on the node.
    #[arg(long, default_value = "/var/lib/lodestone")]
    state_dir: PathBuf,
}

impl Options {
    /// The pods that the container runtime has on record.
    pub(crate) fn sandboxes(&self, host: &Host) -> Sandboxes {
        let mut registry = Registry::new(self.cni_results_dir.clone());
        registry.read_records(host);
        registry.sandboxes(host, |_| false)
    }

    pub fn uninstall(&self) -> Result<()> {
        self.directories.uninstall()?;
        let state = [lodestone_cni::socket, lodestone_cni::guard::dir, lodestone_cni::called_dir];
        state.into_iter().try_for_each(|path| files::remove(&path(&self.state_dir)))
    }

    /// Waits until no agent and no clean-up is at work on this node, and keeps it so until the
    /// result is dropped. An agent that is still running would undo a clean-up.
    pub fn take_turn(&self) -> Result<File> {
        let dir = &self.state_dir;
        files::create_private_dir(dir)?;
        let turn = File::open(dir).with_context(|| format!("cannot open {}", dir.display()))?;
        if turn.try_lock().is_err() {
            tracing::info!("waiting for another lodestone-agent on this node to stop");
            turn.lock()?;
        }
        Ok(turn)
    }
}

pub enum Event {
    Starting(Admission),
    /// The pod with this UID has lost its identity.
    Released(String),
    /// The runtime has written or removed a pod's record.
    RecordsChanged,
    /// Something has changed where our hook is installed.
    InstallChanged,
}

pub struct Pods {
    registry: Registry,
    guard: Guard,
    installer: Installer,
    calls: Calls,
    evidence: Evidence,
    exemption: Exemption,
    classifier: Classifier,
    events: mpsc::Sender<Event>,
    starting: Vec<Admission>,
    /// The links with our programs, and whether each has one for what enters the pod.
    hooked: BTreeMap<u32, bool>,
    /// Whether each link has another's TC program, as of the last check.
    other_programs: BTreeMap<u32, bool>,
    /// The withheld pods that the controller has been asked about.
    asked: BTreeSet<String>,
    /// The name of the newest pod's network, and of the overlay's link.
    network: String,
}

impl Pods {
    pub fn start(
        options: &Options,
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
            watch(installer.watched(), || Event::InstallChanged, events.clone())?;
            watch([&*options.cni_results_dir], || Event::RecordsChanged, events.clone())?;
        }
        // Before the calls are counted, so that no pod is blamed for having started too early.
        installer.update(None, false);
        Ok(Self {
            registry: Registry::new(options.cni_results_dir.clone()),
            guard,
            installer,
            calls: Calls::open(&options.state_dir)?,
            evidence: Evidence::default(),
            exemption: Exemption::default(),
            classifier,
            events,
            starting: Vec::new(),
            hooked: BTreeMap::new(),
            other_programs: BTreeMap::new(),
            asked: BTreeSet::new(),
            network: String::new(),
        })
    }

    pub fn take(&mut self, event: Event, host: &Host, programmer: &mut Programmer) {
        match event {
            Event::Starting(admission) => self.starting.push(admission),
            Event::Released(uid) => programmer.release(uid),
            Event::RecordsChanged => self.registry.read_records(host),
            Event::InstallChanged => self.installer.try_again(),
        }
    }

    /// Looks again at whatever may have been changed behind our back.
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
            faults.saw(Subject::Identities, Fault::RulesRemoved, now);
        }
        for Dropped { pod, reason, packets } in self.exemption.take_dropped() {
            status.count_drops(reason, packets);
            // The rules drop as masqueraded only connections from before the pod had its identity.
            let fault = self.blame(reason).filter(|fault| *fault != Fault::Masqueraded);
            if let Some((link, fault)) = programmer.link_of_pod(pod).zip(fault) {
                faults.saw(Subject::Pod(link), fault, now);
            }
        }
    }

    /// The fault that a pod's dropped packet shows, if any.
    pub fn blame(&self, reason: DropReason) -> Option<Fault> {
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
        let no_rules = self.exemption.failure.clone().map(Fault::RulesNotInstalled);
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

    /// Before the maps are written.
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

    /// After the maps are written, so that no program acts on what an earlier pod left in them.
    pub fn finish(
        &mut self,
        sandboxes: &Sandboxes,
        hooks: &mut Hooks,
        programmer: &mut Programmer,
    ) {
        self.exemption.update(programmer);
        self.hooked.retain(|link, _| sandboxes.contains_key(link));
        for (link, sandbox) in sandboxes {
            // A shortcut would skip the link's other programs, and with them the CNI's policy.
            let has_shortcuts = programmer.has_fast_path() && !sandbox.has_other_programs;
            let both_ways = has_shortcuts || programmer.is_gateway(*link, &sandbox.pod.uid);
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
            let is_safe =
                |found: &PodState| *found == PodState::Ordinary || self.exemption.failure.is_none();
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
                    // It fails only if the agent is stopping.
                    let _ = events.send(Event::Released(pod.uid)).await;
                }
            });
        }
    }
}

/// Sends `event` whenever a file in one of `dirs` changes.
fn watch<'a>(
    dirs: impl IntoIterator<Item = &'a Path>,
    event: fn() -> Event,
    events: mpsc::Sender<Event>,
) -> Result<()> {
    let mut inotify = Inotify::init()?;
    for dir in dirs {
        let changes = WatchMask::CLOSE_WRITE | WatchMask::MOVE | WatchMask::DELETE;
        inotify.watches().add(dir, changes).with_context(|| dir.display().to_string())?;
    }
    thread::spawn(move || {
        while inotify.read_events_blocking(&mut [0; 4096]).is_ok()
            && events.blocking_send(event()).is_ok()
        {}
    });
    Ok(())
}
