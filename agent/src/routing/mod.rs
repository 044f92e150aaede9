//! Attracting addresses over BGP.
//!
//! ```text
//! update ─▶ wanted ─▶ each peer's RIB ─▶ speaker ◀─▶ tcp, discovery ◀─▶ router
//! host ───▶ plan ──────────────────────▶    └─ detector ◀─▶ BFD ◀──────────┤
//!                                                 └─ keeper ─▶ eBPF ◀──────┘
//! ```
//!
//! `wanted`, `peer` and `plan` do no I/O. Each peer has its own tasks, on a thread that the
//! agent's loop cannot hold up. When the agent exits, its connections just close: graceful restart
//! keeps the routes, and the keeper keeps BFD up.

mod detector;
mod discovery;
mod keeper;
mod metrics;
mod peer;
mod plan;
mod sockets;
mod speaker;
mod trouble;
mod wanted;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use lodestone_proto::agent as wire;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Notify, watch};

pub use self::keeper::BfdOffload;
pub use self::metrics::Sessions;
use self::plan::Plan;
use self::speaker::{Order, Shared, Speaker};
use self::wanted::Wanted;
use crate::host::{Host, HostLink};

/// How long after the first snapshot an earlier agent's BFD sessions wait to be carried on.
const ADOPTION_TIME: Duration = Duration::from_secs(30);

pub struct Routing {
    wanted: Wanted,
    keeper: Arc<BfdOffload>,
    peers: BTreeMap<String, Handle>,
    sessions: Sessions,
    changed: Arc<Notify>,
    is_started: bool,
    /// Absent only while being dropped.
    runtime: Option<Runtime>,
}

/// Dropping it ends the session, and the router drops its routes.
struct Handle {
    orders: watch::Sender<Order>,
    shared: Arc<Shared>,
    /// The last revision of which the router has been sent every route.
    revision: u64,
}

impl Routing {
    pub fn new(node: &str, keeper: BfdOffload) -> Result<Self> {
        let mut runtime = Builder::new_multi_thread();
        Ok(Self {
            wanted: Wanted::new(node),
            keeper: Arc::new(keeper),
            peers: BTreeMap::new(),
            sessions: Sessions::default(),
            changed: Arc::default(),
            is_started: false,
            runtime: Some(runtime.worker_threads(1).thread_name("routing").enable_all().build()?),
        })
    }

    /// For metrics.
    pub fn sessions(&self) -> Sessions {
        self.sessions.clone()
    }

    /// Returns when [`Self::report`] may have more to say.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    pub fn accept(&mut self, update: &wire::Update) {
        if update.snapshot {
            // A new leader counts revisions afresh.
            self.peers.values_mut().for_each(|handle| handle.revision = 0);
        }
        self.wanted.apply(update);
    }

    /// The maps' entry for this address has changed.
    pub fn review(&mut self, ip: IpAddr) {
        self.wanted.review(ip);
    }

    /// Whether a router will send traffic to this link.
    pub fn needs(&self, link: &HostLink) -> bool {
        self.wanted.peers().values().any(|peer| peer.is_on(link))
    }

    /// Call it only when all that was accepted is in the maps. No session starts before that, so a
    /// router hears End-of-RIB only after every route. `hooked` is the links that have the datapath.
    pub fn reconcile(&mut self, hooked: &Host, is_programmed: impl Fn(IpAddr) -> bool) {
        let Some(runtime) = self.runtime.as_ref().filter(|_| self.wanted.is_synced()) else {
            return;
        };
        if !std::mem::replace(&mut self.is_started, true) {
            let keeper = self.keeper.clone();
            runtime.spawn(async move {
                tokio::time::sleep(ADOPTION_TIME).await;
                keeper.drop_inherited();
            });
        }
        let changes = self.wanted.take_changes(is_programmed);
        self.peers.retain(|name, _| self.wanted.peers().contains_key(name));
        for (name, order) in Plan::for_all(&self.wanted, hooked) {
            let mut starting = None;
            let handle = self.peers.entry(name.clone()).or_insert_with(|| {
                let shared = Arc::new(Shared::new(name, self.changed.clone()));
                let (orders, receiver) = watch::channel(order.clone());
                starting = Some(Speaker::new(shared.clone(), receiver, self.keeper.clone()));
                Handle { orders, shared, revision: 0 }
            });
            handle.shared.set_routes(changes.iter().map(|p| (*p, self.wanted.route(p, name))));
            if *handle.orders.borrow() != order {
                drop(handle.orders.send_replace(order));
            }
            starting.map(|speaker| runtime.spawn(speaker.run()));
        }
        self.sessions.set(self.peers.values().map(|handle| handle.shared.clone()).collect());
    }

    /// `revision` is that of the last update that was accepted and reconciled.
    pub fn report(&mut self, revision: u64) -> Vec<wire::Session> {
        let report = |handle: &mut Handle| {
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
    /// Stops the tasks before their handles go, which they would take for an order to withdraw.
    fn drop(&mut self) {
        let runtime = self.runtime.take();
        // On a thread of its own, because a runtime cannot be waited for from inside another.
        std::thread::scope(|scope| drop(scope.spawn(|| drop(runtime))));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
