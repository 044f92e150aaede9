//! A scenario's share of the running lab: its lock, its namespaces and its clean-up.

use std::cell::RefCell;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::ops::Deref;
use std::{env, thread};

use anyhow::Result;
use k8s_openapi::api::core::v1::{Namespace as NamespaceObject, ServiceAccount};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{Semaphore, SemaphorePermit};
use xtask::check::KEEP_VARIABLE;
use xtask::lab::state_dir;
use xtask::process::Run;

use crate::cluster::SCENARIO_LABEL;
use crate::manifest::Manifest;
use crate::wait::unblock;
use crate::{Host, Lab, Namespace, report};

/// The cluster-scoped kinds that are removed when a scenario that created them ends.
const STOCK_KINDS: &str = "namespaces,clusterroles,clusterrolebindings";
const OUR_KINDS: &str = "publicips,publicipclasses";

/// How many scenarios share the lab at a time. Two cores are busy with this many.
static TURNS: Semaphore = Semaphore::const_new(10);

/// A scenario that runs beside others. It acts as the cluster's admin in a fresh [`Namespace`].
pub struct Scenario {
    lab: Lab,
    home: Namespace,
    namespaces: RefCell<Vec<String>>,
    restores_lab: bool,
    cleans_up: bool,
    /// The shared or exclusive lock on the lab. It is a file lock, so it works across processes.
    _lock: File,
    _turn: SemaphorePermit<'static>,
}

/// A scenario that has the lab to itself, and may disturb it. The lab is restored when it ends.
pub struct Exclusive(Scenario);

impl Scenario {
    pub async fn shared() -> Self {
        Self::start(false).await
    }

    pub async fn exclusive() -> Exclusive {
        Exclusive(Self::start(true).await)
    }

    async fn start(exclusive: bool) -> Self {
        let lab = Lab::attach().unwrap_or_else(|error| panic!("{error:#}"));
        // Only this thread enters the lab's network namespace, so the runtime must have no others.
        let flavor = Handle::current().runtime_flavor();
        assert_eq!(flavor, RuntimeFlavor::CurrentThread, "a scenario is a plain #[tokio::test]");
        Host::Control.enter().expect("the lab has a control host");

        // Scenarios hold thousands of sockets, and a shell's soft limit is often 1,024.
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })
            .expect("the limit rises");

        let lock = File::create(state_dir().join("scenarios.lock")).expect("the lock file opens");
        if exclusive { lock.lock() } else { lock.lock_shared() }.expect("the lab is locked");
        // A shared scenario waits here with its lock held. That keeps exclusive ones out until all the
        // shared ones have run, so that their waits overlap.
        let turn = TURNS.acquire().await.expect("it is never closed");

        let name = unique_name(thread::current().name().unwrap_or_default());
        let home = Namespace::as_admin(&name, &name).await;
        let namespaces = RefCell::default();
        let scenario = Self {
            lab,
            home,
            namespaces,
            restores_lab: exclusive,
            cleans_up: true,
            _lock: lock,
            _turn: turn,
        };
        scenario.add_namespace(&name).await;
        scenario
    }

    pub fn nodes(&self) -> Vec<Host> {
        self.lab.nodes().collect()
    }

    /// A name that no other scenario uses, for a cluster-scoped object.
    pub fn unique(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.home.name())
    }

    /// Creates another namespace, such as for a second tenant.
    pub async fn another_namespace(&self, suffix: &str) -> Namespace {
        self.add_namespace(&self.unique(suffix)).await
    }

    async fn add_namespace(&self, name: &str) -> Namespace {
        self.home.create(Manifest::<NamespaceObject>::new(name)).await;
        self.namespaces.borrow_mut().push(name.into());
        let namespace = self.home.in_namespace(name);
        // The API server refuses pods until the default ServiceAccount exists.
        namespace.until::<ServiceAccount>("default", "exists", |_| true).await;
        namespace
    }

    /// Starts deleting the scenario's objects. They finish going while the next scenario runs.
    fn remove_objects(&self) -> Result<()> {
        let kubectl = |args: &[&str]| self.lab.kubectl().args(args).read();
        let selector = format!("--selector={SCENARIO_LABEL}={}", self.home.name());
        if self.lab.options().bare {
            return kubectl(&["delete", STOCK_KINDS, &selector, "--wait=false"]).map(drop);
        }
        kubectl(&["delete", &format!("{STOCK_KINDS},{OUR_KINDS}"), &selector, "--wait=false"])?;

        // Retained addresses would fill the default class over many runs in one lab.
        let columns = "-ocustom-columns=:.metadata.name,:.spec.claimRef.namespace";
        let addresses = kubectl(&["get", "publicips", "--no-headers", columns])?;
        let namespaces = self.namespaces.borrow();
        let rows = addresses.lines().filter_map(|row| row.split_once(' '));
        let ours = rows.filter(|(_, owner)| namespaces.iter().any(|name| name == owner.trim()));
        let names: Vec<_> = ours.map(|(name, _)| name).collect();
        if !names.is_empty() {
            kubectl(
                &[&["delete", "publicips", "--wait=false", "--ignore-not-found"], &*names].concat(),
            )?;
        }
        Ok(())
    }
}

impl Drop for Scenario {
    fn drop(&mut self) {
        if !self.cleans_up {
            return;
        }
        let failed = thread::panicking();
        if failed {
            report::print(&self.lab, &self.namespaces.borrow());
            if env::var_os(KEEP_VARIABLE).is_some() {
                return;
            }
        }
        let restored = if self.restores_lab { self.lab.restore() } else { Ok(()) };
        match restored.and(self.remove_objects()) {
            Ok(()) => {}
            // A second panic would abort every scenario.
            Err(error) if failed => eprintln!("cannot clean up: {error:#}"),
            Err(error) => panic!("cannot clean up: {error:#}\n{}", self.lab.report()),
        }
    }
}

impl Deref for Scenario {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.home
    }
}

impl Exclusive {
    /// Skips the clean-up. A benchmark's lab is torn down anyway, and removing its thousands of
    /// objects would take minutes.
    pub fn without_clean_up(mut self) -> Self {
        self.0.cleans_up = false;
        self
    }

    /// Does something to the whole lab, such as `|lab| lab.cut(Host::Node(2))`.
    pub async fn disturb<T: Send + 'static>(
        &self,
        action: impl FnOnce(&Lab) -> Result<T> + Send + 'static,
    ) -> T {
        let lab = self.0.lab.clone();
        unblock(move || action(&lab)).await.unwrap_or_else(|error| panic!("{error:#}"))
    }

    /// Upgrades the release to the lab's own values and these `key=value` settings.
    pub async fn helm_upgrade(&self, settings: &[&str]) {
        let settings: Vec<_> = settings.iter().map(|setting| setting.to_string()).collect();
        self.disturb(move |lab| {
            lab.helm_upgrade(&settings.iter().map(String::as_str).collect::<Vec<_>>())
        })
        .await;
    }
}

impl Deref for Exclusive {
    type Target = Scenario;

    fn deref(&self) -> &Scenario {
        &self.0
    }
}

/// Returns the start of the test's name plus a random part, short enough to take a suffix.
fn unique_name(test: &str) -> String {
    let function = test.rsplit("::").next().unwrap_or(test);
    let words: String = function.replace('_', "-").chars().take(30).collect();
    format!("{words}-{:06x}", RandomState::new().hash_one(test) >> 40)
}
