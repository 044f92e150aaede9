//! This node's pods: which link is whose, and letting each start once that link is safe.
//!
//! ```text
//! runtime ─▶ CNI plugin ─▶ admission ─▶ controller: has it an identity?
//!                              └──────▶ the agent's loop: hook its link, write its entries
//! ```

mod admission;
mod conntrack;
mod guard;
pub mod install;
pub mod nftables;
mod registry;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use lodestone_proto::agent::classification::Verdict;
use tokio::sync::{mpsc, watch};

use self::admission::Admission;
use self::guard::Guard;
use self::registry::Registry;
use crate::controller::Classifier;
use crate::datapath::{self, Hooks};
use crate::host::Host;
use crate::plan::Sandboxes;
use crate::programmer::Programmer;

#[derive(Clone, clap::Args)]
#[group(id = "cni")]
pub struct Options {
    /// The runtime's CNI configurations. Without it, no pod gets an outbound identity.
    #[arg(long)]
    cni_conf_dir: Option<PathBuf>,
    #[arg(long, default_value = "/opt/cni/bin")]
    cni_bin_dir: PathBuf,
    /// Where the runtime keeps each pod's CNI result.
    #[arg(long, default_value = "/var/lib/cni/results")]
    cni_results_dir: PathBuf,
    /// Shared with the CNI plugin, so it must have the same path on the node.
    #[arg(long, default_value = "/var/lib/lodestone")]
    state_dir: PathBuf,
    /// The controller's. Its pods never wait for it.
    #[arg(long, env = "POD_NAMESPACE", default_value = "lodestone-system")]
    namespace: String,
}

impl Options {
    /// The pods that the container runtime has on record.
    pub(crate) fn sandboxes(&self, host: &Host) -> Sandboxes {
        let mut registry = Registry::new(self.cni_results_dir.clone());
        registry.read_results(host);
        registry.sandboxes(host)
    }

    /// Waits until no agent and no clean-up is at work on this node, and keeps it so until the
    /// result is dropped. An agent that is still running would undo a clean-up.
    pub fn take_turn(&self) -> Result<File> {
        let dir = &self.state_dir;
        let opened = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(dir)
            .and_then(|()| File::open(dir));
        let turn = opened.with_context(|| format!("cannot open {}", dir.display()))?;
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
}

pub struct Pods {
    registry: Registry,
    guard: Guard,
    classifier: Classifier,
    events: mpsc::UnboundedSender<Event>,
    starting: Vec<Admission>,
    /// The links with our programs, and whether each has one for what enters the pod.
    hooked: BTreeMap<u32, bool>,
    /// The withheld pods that the controller has been asked about.
    asked: BTreeSet<String>,
    plugin: watch::Receiver<Result<(), String>>,
    rules: Option<Result<(), String>>,
}

impl Pods {
    pub fn start(
        options: &Options,
        pin_dir: &Path,
        classifier: Classifier,
        events: mpsc::UnboundedSender<Event>,
    ) -> Result<Self> {
        let guard = Guard::open(&options.state_dir)?;
        let listener = admission::listen(&options.state_dir)?;
        tokio::spawn(admission::serve(
            listener,
            options.namespace.clone(),
            classifier.clone(),
            events.clone(),
        ));
        Ok(Self {
            registry: Registry::new(options.cni_results_dir.clone()),
            guard,
            classifier,
            events,
            starting: Vec::new(),
            hooked: BTreeMap::new(),
            asked: BTreeSet::new(),
            plugin: install::keep_installed(options, datapath::maps_dir(pin_dir))?,
            rules: None,
        })
    }

    pub fn take(&mut self, event: Event, programmer: &mut Programmer) {
        match event {
            Event::Starting(admission) => self.starting.push(admission),
            Event::Released(uid) => programmer.release(uid),
        }
    }

    /// Looks again at whatever may have been changed behind our back.
    pub fn check(&mut self, host: &Host) {
        self.registry.read_results(host);
        self.asked.clear();
        self.rules = self.rules.take().filter(|rules| rules.is_ok() && nftables::are_present());
    }

    /// Why pods on this node cannot be trusted to leave as their identities.
    pub fn problem(&self) -> Option<String> {
        self.plugin.borrow().clone().err().or_else(|| self.rules.clone()?.err())
    }

    /// Before the maps are written.
    pub fn prepare(&mut self, host: &Host, programmer: &mut Programmer) -> Result<Sandboxes> {
        self.starting.retain(|admission| !admission.state.is_closed());
        self.starting.iter().for_each(|admission| self.registry.learn(&admission.pod, host));
        if self.rules.is_none() && programmer.has_identities() {
            let rules = nftables::install().inspect_err(|error| tracing::error!("{error:#}"));
            self.rules = Some(rules.map_err(|error| format!("{error:#}")));
        }
        if programmer.is_synced() {
            let changed = !programmer.take_guard_changes().is_empty();
            self.guard.set(programmer.desired().guarded_namespaces.keys(), changed)?;
        }
        Ok(self.registry.sandboxes(host))
    }

    /// After the maps are written, so that no program acts on what an earlier pod left in them.
    pub fn finish(
        &mut self,
        sandboxes: &Sandboxes,
        hooks: &mut Hooks,
        programmer: &mut Programmer,
    ) {
        self.hooked.retain(|link, _| sandboxes.contains_key(link));
        for (link, sandbox) in sandboxes {
            let both_ways =
                programmer.has_fast_path() || programmer.is_gateway(*link, &sandbox.pod.uid);
            if self.hooked.get(link) != Some(&both_ways) {
                match hooks.attach_to_pod(*link, both_ways) {
                    Ok(()) => drop(self.hooked.insert(*link, both_ways)),
                    // Most likely the pod has just gone.
                    Err(error) => tracing::debug!(pod = sandbox.pod.name, "{error:#}"),
                }
            }
        }

        let (rerouted, internal) = programmer.take_rerouted();
        if !rerouted.is_empty() {
            let internal = internal.clone();
            tokio::task::spawn_blocking(move || conntrack::forget(&rerouted, &internal));
        }
        self.ask_about_withheld(programmer);

        for Admission { pod, state } in &self.starting {
            let link =
                sandboxes.iter().find(|(link, s)| s.pod == *pod && self.hooked.contains_key(link));
            state.send_replace(link.map(|(link, _)| programmer.pod_state(*link)));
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
                    let _ = events.send(Event::Released(pod.uid));
                }
            });
        }
    }
}
