//! Attracting addresses over BGP.
//!
//! ```text
//! update ─▶ desired_routes ─▶ peer_state (RIB) ─▶ speaker ◀─▶ TCP ◀─────────▶ router
//! host ───▶ plan ───────────────────────────────▶    ├─ discovery ◀─▶ NDP ◀─────┤
//!                                                    └─ bfd ◀─▶ UDP ◀───────────┤
//!                                                        └─ bfd_offload ─▶ eBPF ┘
//! ```
//!
//! `desired_routes`, `peer` and `plan` do no I/O. Each peer has its own tasks, on a thread that the
//! agent's loop cannot block. When the agent exits, its connections just close: graceful restart
//! keeps the routes, and the BFD offload keeps BFD up.

mod bfd;
mod bfd_offload;
mod desired_routes;
mod discovery;
mod metrics;
mod peer;
mod peer_state;
mod plan;
mod session_error;
mod sockets;
mod speaker;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use lodestone_proto::agent as wire;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Notify, watch};

pub use self::bfd_offload::BfdOffload;
use self::desired_routes::DesiredRoutes;
pub use self::metrics::SessionMetrics;
use self::peer::PeerConfig;
use self::peer_state::PeerState;
use self::plan::{PeerPlan, PlanOrError};
use self::speaker::Speaker;
use crate::host::{Host, HostLink};
use crate::plan::{BgpRouter, BgpRouters};

/// How long after the first snapshot an earlier agent's BFD sessions are kept for a peer to resume.
const ADOPTION_TIME: Duration = Duration::from_secs(30);

pub struct Routing {
    desired: DesiredRoutes,
    offload: Arc<BfdOffload>,
    peers: BTreeMap<String, PeerHandle>,
    sessions: SessionMetrics,
    changed: Arc<Notify>,
    is_started: bool,
    /// `None` only while this is being dropped.
    runtime: Option<Runtime>,
}

/// The loop's handle to a peer's task. Dropping it ends the session, and so withdraws the routes.
struct PeerHandle {
    plans: watch::Sender<PlanOrError>,
    shared: Arc<PeerState>,
    /// The last revision of which the router has been sent every route.
    revision: u64,
}

impl Routing {
    pub fn new(node: &str, offload: BfdOffload) -> Result<Self> {
        let mut runtime = Builder::new_multi_thread();
        Ok(Self {
            desired: DesiredRoutes::new(node),
            offload: Arc::new(offload),
            peers: BTreeMap::new(),
            sessions: SessionMetrics::default(),
            changed: Arc::default(),
            is_started: false,
            runtime: Some(runtime.worker_threads(1).thread_name("routing").enable_all().build()?),
        })
    }

    pub fn sessions(&self) -> SessionMetrics {
        self.sessions.clone()
    }

    /// Completes when [`Self::report`] may have changed.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    pub fn accept(&mut self, update: &wire::Update) {
        if update.snapshot {
            // A new leader counts revisions afresh.
            self.peers.values_mut().for_each(|handle| handle.revision = 0);
        }
        self.desired.apply(update);
    }

    /// Call this when an address's map entry has changed, as only a programmed address is
    /// announced.
    pub fn review(&mut self, ip: IpAddr) {
        self.desired.review(ip);
    }

    /// Whether a router will send traffic to this link.
    pub fn needs(&self, link: &HostLink) -> bool {
        self.desired.peers().values().any(|peer| peer.is_on(link))
    }

    /// The routers with a known address that are neighbours on a link with the datapath.
    pub fn routers(&self, hooked: &Host) -> BgpRouters {
        let router = |(name, peer): (&String, &PeerConfig)| {
            let (link, address) =
                (hooked.usable_links().find(|link| peer.is_on(link))?.index, peer.address?);
            let mac = hooked.neighbours.get(&(link, address)).copied();
            Some((name.clone(), BgpRouter { link, address, mac }))
        };
        self.desired.peers().iter().filter_map(router).collect()
    }

    /// Starts, updates and stops the peers' tasks. Call it only when every accepted update is in
    /// the maps, so that a router gets End-of-RIB only after every route. `hooked` has the links
    /// with the datapath.
    pub fn reconcile(&mut self, hooked: &Host, is_programmed: impl Fn(IpAddr) -> bool) {
        let Some(runtime) = self.runtime.as_ref().filter(|_| self.desired.is_synced()) else {
            return;
        };
        if !std::mem::replace(&mut self.is_started, true) {
            let offload = self.offload.clone();
            runtime.spawn(async move {
                tokio::time::sleep(ADOPTION_TIME).await;
                offload.drop_inherited();
            });
        }
        let changes = self.desired.take_changes(is_programmed);
        self.peers.retain(|name, _| self.desired.peers().contains_key(name));
        for (name, planned) in PeerPlan::for_all(&self.desired, hooked) {
            let mut starting = None;
            let handle = self.peers.entry(name.clone()).or_insert_with(|| {
                let shared = Arc::new(PeerState::new(name, self.changed.clone()));
                let (plans, receiver) = watch::channel(planned.clone());
                starting = Some(Speaker::new(shared.clone(), receiver, self.offload.clone()));
                PeerHandle { plans, shared, revision: 0 }
            });
            handle.shared.set_routes(changes.iter().map(|p| (*p, self.desired.route(p, name))));
            if *handle.plans.borrow() != planned {
                drop(handle.plans.send_replace(planned));
            }
            starting.map(|speaker| runtime.spawn(speaker.run()));
        }
        self.sessions.set(self.peers.values().map(|handle| handle.shared.clone()).collect());
    }

    /// `revision` is that of the last update that was accepted and reconciled.
    pub fn report(&mut self, revision: u64) -> Vec<wire::Session> {
        let report = |handle: &mut PeerHandle| {
            let (session, is_current) = handle.shared.report();
            if is_current {
                handle.revision = revision;
            } else if session.established_at == 0 {
                handle.revision = 0;
            }
            wire::Session { revision: handle.revision, ..session }
        };
        self.peers.values_mut().map(report).collect()
    }
}

impl Drop for Routing {
    /// Stops the tasks before their handles are dropped, which would make them withdraw the routes.
    fn drop(&mut self) {
        let runtime = self.runtime.take();
        // A runtime cannot be dropped from inside another, so a separate thread does it.
        std::thread::scope(|scope| drop(scope.spawn(|| drop(runtime))));
    }
}
