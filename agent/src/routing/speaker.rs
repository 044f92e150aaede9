//! The task of one BGP peer: connect, run the session, and retry.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lodestone_bgp::{Notification, Session, State, bfd};
use lodestone_proto::reasons::{BfdState, SessionReason};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;

use super::bfd::{BfdHandle, Health};
use super::bfd_offload::BfdOffload;
use super::discovery;
use super::peer_state::{PeerState, Progress};
use super::plan::{PeerPlan, PlanOrError};
use super::session_error::SessionError;
use super::sockets::SessionEnds;
use crate::util::Backoff;

/// This is longer than ARP takes to give up, so that an absent router is told from a silent one.
const CONNECT_TIME: Duration = Duration::from_secs(5);
/// How long to wait for a router advertisement, without and with an address from an earlier one.
const DISCOVERY_TIMES: [Duration; 2] = [Duration::from_secs(5), Duration::from_millis(500)];
const CLOSE_TIME: Duration = Duration::from_secs(1);
const BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(250), Duration::from_secs(15), 0.75..1.0);
/// An attempt that lasts this long ends the back-off.
const STEADY: Duration = Duration::from_secs(30);
const READ_BYTES: usize = 16 << 10;

pub struct Speaker {
    shared: Arc<PeerState>,
    plans: watch::Receiver<PlanOrError>,
    offload: Arc<BfdOffload>,
    bfd_handle: Option<BfdHandle>,
    /// The router that last advertised itself, and on which link.
    discovered: Option<(u32, IpAddr)>,
}

impl Speaker {
    pub fn new(
        shared: Arc<PeerState>,
        plans: watch::Receiver<PlanOrError>,
        offload: Arc<BfdOffload>,
    ) -> Self {
        Self { shared, plans, offload, bfd_handle: None, discovered: None }
    }

    /// Returns when the peer is removed.
    pub async fn run(mut self) {
        let mut backoff = BACKOFF;
        while self.plans.has_changed().is_ok() {
            let (planned, started) = (self.plans.borrow_and_update().clone(), Instant::now());
            let outcome = self.attempt(planned).await;
            self.report_end(outcome.as_ref().err());
            if outcome.is_ok() || started.elapsed() > STEADY {
                backoff.reset();
            }
            if outcome.is_err() {
                self.back_off(&mut backoff).await;
            }
        }
    }

    /// Waits before the next attempt. A new plan, or BFD coming up, ends the wait and the back-off.
    async fn back_off(&mut self, backoff: &mut Backoff) {
        let until = Instant::now() + backoff.next_pause();
        loop {
            tokio::select! {
                () = tokio::time::sleep_until(until.into()) => return,
                _ = self.plans.changed() => return backoff.reset(),
                health = next_health(&mut self.bfd_handle) => {
                    self.report_bfd();
                    if health.state == bfd::BfdState::Up {
                        return backoff.reset();
                    }
                }
            }
        }
    }

    /// Returns `Ok` if a new plan ended the attempt.
    async fn attempt(&mut self, planned: PlanOrError) -> Result<(), SessionError> {
        let plan = planned.inspect_err(|_| self.bfd_handle = None)?;
        let mut plans = self.plans.clone();
        let (ends, mut stream) = tokio::select! {
            connected = self.connect(&plan) => connected?,
            _ = plans.changed() => return Ok(()),
        };
        let is_first = self.shared.report().0.establishments == 0;
        let mut session = Session::new(plan.session(ends.local(0), is_first), Instant::now());
        let outcome = self.run_session(&plan, ends, &mut stream, &mut session).await;
        self.report_end(outcome.as_ref().err());
        // Closing with bytes unread would reset the connection, and might lose our last message.
        let close = async {
            stream.write_all(session.output()).await?;
            stream.shutdown().await?;
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
        };
        let _ = timeout(CLOSE_TIME, close).await;
        outcome
    }

    async fn connect(&mut self, plan: &PeerPlan) -> Result<(SessionEnds, TcpStream), SessionError> {
        let remote = match plan.peer.address {
            Some(address) => address,
            None => self.discover(plan).await?,
        };
        self.shared.update(|state| state.report.address = remote.to_string());
        let (port, password) = (plan.peer.port, plan.peer.password.as_ref());
        let failed =
            |error| SessionError::connecting(&error, (remote, port).into(), password.is_some());
        let ends = SessionEnds::find(plan.source, remote, plan.link).map_err(failed)?;
        self.configure_bfd(ends, plan.peer.bfd)?;
        let connecting = ends.connect(port, password.map(|password| &password.key[..]));
        let connected = timeout(CONNECT_TIME, connecting).await;
        Ok((ends, connected.unwrap_or(Err(ErrorKind::TimedOut.into())).map_err(failed)?))
    }

    async fn discover(&mut self, plan: &PeerPlan) -> Result<IpAddr, SessionError> {
        let link = plan.link.unwrap_or(0);
        let known = self.discovered.filter(|(earlier, _)| *earlier == link).map(|(_, ip)| ip);
        let limit = DISCOVERY_TIMES[usize::from(known.is_some())];
        let heard = timeout(limit, discovery::router_on(link, plan.mac)).await.ok();
        let heard = heard.transpose().map_err(SessionError::of_socket("router discovery"))?;
        let router = heard.or(known).ok_or_else(|| {
            let advice = "turn on router advertisements there, or set a link-local peerAddress";
            SessionError::new(
                SessionReason::NoRouter,
                format!("no router advertises itself on the link: {advice}"),
            )
        })?;
        self.discovered = Some((link, router));
        Ok(router)
    }

    /// BFD outlasts connections, so that a router that holds our routes can tell if the node dies.
    fn configure_bfd(
        &mut self,
        ends: SessionEnds,
        config: Option<bfd::Config>,
    ) -> Result<(), SessionError> {
        self.bfd_handle.take_if(|bfd_handle| bfd_handle.ends != ends || config.is_none());
        match (&self.bfd_handle, config) {
            (Some(bfd_handle), Some(config)) => drop(bfd_handle.config.send(config)),
            (None, Some(config)) => {
                let started = BfdHandle::start(ends, config, self.offload.clone());
                self.bfd_handle = Some(started.map_err(SessionError::of_socket("BFD"))?);
            }
            (_, None) => {}
        }
        self.report_bfd();
        Ok(())
    }

    async fn run_session(
        &mut self,
        plan: &PeerPlan,
        ends: SessionEnds,
        stream: &mut TcpStream,
        session: &mut Session,
    ) -> Result<(), SessionError> {
        let (mut reader, mut writer) = stream.split();
        let mut buffer = vec![0; READ_BYTES];
        let mut earlier_failures = self.health().map_or(0, |health| health.failures);
        loop {
            self.shared.update(|state| state.advance(session))?;
            let closed = SessionError::closed(session.state() == State::Established);
            tokio::select! {
                biased;
                changed = self.plans.changed() => {
                    let next = changed.ok().and_then(|()| self.plans.borrow().clone().ok());
                    let Some(next) = next.as_ref().filter(|next| next.connects_as(plan)) else {
                        end_session(session, plan, next.as_ref());
                        return Ok(());
                    };
                    self.configure_bfd(ends, next.peer.bfd)?;
                    earlier_failures = self.health().map_or(0, |health| health.failures);
                }
                health = next_health(&mut self.bfd_handle) => {
                    self.report_bfd();
                    if health.failures > earlier_failures {
                        session.cease(&Notification::BFD_DOWN);
                        return Err(SessionError::new(SessionReason::BfdDown, "BFD found the router unreachable"));
                    }
                }
                written = writer.write(session.output()), if !session.output().is_empty() => {
                    session.sent(written.map_err(|_| closed)?, Instant::now());
                }
                read = reader.read(&mut buffer) => {
                    let bytes = &buffer[..read.ok().filter(|count| *count > 0).ok_or(closed)?];
                    self.shared.with_rib(|rib| session.receive(bytes, rib, Instant::now()))?;
                    // A router that sends a full table waits its turn with the other peers.
                    tokio::task::yield_now().await;
                }
                () = self.shared.has_routes.notified() => {}
                () = tokio::time::sleep_until(session.deadline().into()) => {}
            }
        }
    }

    fn health(&self) -> Option<Health> {
        self.bfd_handle.as_ref().map(|bfd_handle| *bfd_handle.health.borrow())
    }

    fn report_bfd(&self) {
        let bfd = self.health().map_or("", |health| reported(health.state).as_str());
        self.shared.update(|state| state.report.bfd = bfd.into());
    }

    fn report_end(&self, error: Option<&SessionError>) {
        self.report_bfd();
        self.shared.update(|Progress { report, sent_version, .. }| {
            let was_up = std::mem::take(&mut report.established_at) != 0;
            (*sent_version, report.routes, report.ipv4, report.ipv6) = (None, 0, false, false);
            if let Some(error) = error.filter(|new| was_up || new.message != report.message) {
                tracing::warn!(peer = report.peer, "no BGP session: {}", error.message);
                (report.reason, report.message) =
                    (error.reason.as_str().into(), error.message.clone());
            }
        });
    }
}

/// If the next connection is to the same neighbour, sends no NOTIFICATION, so that the router keeps
/// our routes by graceful restart.
fn end_session(session: &mut Session, plan: &PeerPlan, next: Option<&PeerPlan>) {
    let is_restart =
        |next: &PeerPlan| next.is_same_neighbour(plan) && next.peer.restart_seconds.is_some();
    match next {
        Some(next) if session.is_graceful() && is_restart(next) => {}
        Some(_) => session.cease(&Notification::RECONFIGURED),
        None => session.cease(&Notification::DECONFIGURED),
    }
}

fn reported(state: bfd::BfdState) -> BfdState {
    match state {
        bfd::BfdState::AdminDown => BfdState::AdminDown,
        bfd::BfdState::Down => BfdState::Down,
        bfd::BfdState::Init => BfdState::Init,
        bfd::BfdState::Up => BfdState::Up,
    }
}

async fn next_health(bfd_handle: &mut Option<BfdHandle>) -> Health {
    if let Some(BfdHandle { health, .. }) = bfd_handle
        && health.changed().await.is_ok()
    {
        return *health.borrow();
    }
    std::future::pending().await
}
