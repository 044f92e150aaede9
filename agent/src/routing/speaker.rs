//! The task of one peer: connect, converse, and try again.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use ipnet::IpNet;
use lodestone_bgp::{Attributes, Family, Notification, Rib, Session, State, bfd};
use lodestone_proto::agent as wire;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::detector::{Detector, Health};
use super::keeper::BfdOffload;
use super::plan::Plan;
use super::sockets::Ends;
use super::trouble::Trouble;
use super::{discovery, lock};

/// Longer than ARP takes to give up, so that an absent router is told from a silent one.
const CONNECT_TIME: Duration = Duration::from_secs(5);
/// How long to wait for a router advertisement, without and with an address from an earlier one.
const DISCOVERY_TIMES: [Duration; 2] = [Duration::from_secs(5), Duration::from_millis(500)];
const FAREWELL_TIME: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// An attempt that lasts this long ends the back-off.
const STEADY: Duration = Duration::from_secs(30);
const READ_BYTES: usize = 16 << 10;

pub type Order = Result<Plan, Trouble>;

/// What the task shares with the agent's loop.
pub struct Shared {
    state: Mutex<Progress>,
    has_routes: Notify,
    has_news: Arc<Notify>,
}

#[derive(Default)]
struct Progress {
    rib: Rib,
    report: wire::Session,
    /// The version of the RIB that the present session has sent in full.
    sent_version: Option<u64>,
}

impl Shared {
    pub fn new(name: &str, has_news: Arc<Notify>) -> Self {
        let report = wire::Session { peer: name.into(), ..Default::default() };
        let state = Mutex::new(Progress { report, ..Progress::default() });
        Self { state, has_routes: Notify::new(), has_news }
    }

    pub fn set_routes(&self, routes: impl Iterator<Item = (IpNet, Option<Arc<Attributes>>)>) {
        let rib = &mut lock(&self.state).rib;
        let before = rib.version();
        routes.for_each(|(prefix, attributes)| rib.set(prefix, attributes));
        if rib.version() != before {
            self.has_routes.notify_one();
        }
    }

    /// And whether the router has been sent every route.
    pub fn report(&self) -> (wire::Session, bool) {
        let state = lock(&self.state);
        (state.report.clone(), state.sent_version == Some(state.rib.version()))
    }

    fn update<T>(&self, change: impl FnOnce(&mut Progress) -> T) -> T {
        let mut state = lock(&self.state);
        let before = (state.report.clone(), state.sent_version);
        let result = change(&mut state);
        if (&state.report, state.sent_version) != (&before.0, before.1) {
            self.has_news.notify_one();
        }
        result
    }
}

pub struct Speaker {
    shared: Arc<Shared>,
    orders: watch::Receiver<Order>,
    keeper: Arc<BfdOffload>,
    detector: Option<Detector>,
    /// The router that last advertised itself, and on which link.
    discovered: Option<(u32, IpAddr)>,
}

impl Speaker {
    pub fn new(
        shared: Arc<Shared>,
        orders: watch::Receiver<Order>,
        keeper: Arc<BfdOffload>,
    ) -> Self {
        Self { shared, orders, keeper, detector: None, discovered: None }
    }

    /// Returns when the peer is no longer wanted.
    pub async fn run(mut self) {
        let mut pause = SHORTEST_PAUSE;
        while self.orders.has_changed().is_ok() {
            let (order, started) = (self.orders.borrow_and_update().clone(), Instant::now());
            let outcome = self.attempt(order).await;
            self.note_end(outcome.as_ref().err());
            if outcome.is_ok() || started.elapsed() > STEADY {
                pause = SHORTEST_PAUSE;
            }
            if outcome.is_err() {
                pause = self.rest(pause).await;
            }
        }
    }

    /// Returns the next pause. A new order, or BFD coming up, is reason to try at once.
    async fn rest(&mut self, pause: Duration) -> Duration {
        let until = Instant::now() + pause.mul_f32(0.75 + fastrand::f32() / 4.0);
        loop {
            tokio::select! {
                () = tokio::time::sleep_until(until.into()) => return LONGEST_PAUSE.min(pause * 2),
                _ = self.orders.changed() => return SHORTEST_PAUSE,
                health = next_health(&mut self.detector) => {
                    self.note_bfd();
                    if health.state == bfd::State::Up {
                        return SHORTEST_PAUSE;
                    }
                }
            }
        }
    }

    /// Succeeds if it was ended by a new order.
    async fn attempt(&mut self, order: Order) -> Result<(), Trouble> {
        let plan = order.inspect_err(|_| self.detector = None)?;
        let mut orders = self.orders.clone();
        let (ends, mut stream) = tokio::select! {
            connected = self.connect(&plan) => connected?,
            _ = orders.changed() => return Ok(()),
        };
        let is_first = self.shared.report().0.establishments == 0;
        let mut session = Session::new(plan.session(ends.local(0), is_first), Instant::now());
        let outcome = self.converse(&plan, ends, &mut stream, &mut session).await;
        self.note_end(outcome.as_ref().err());
        // Closing with bytes unread would reset the connection, and might lose our last message.
        let farewell = async {
            stream.write_all(session.output()).await?;
            stream.shutdown().await?;
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
        };
        let _ = timeout(FAREWELL_TIME, farewell).await;
        outcome
    }

    async fn connect(&mut self, plan: &Plan) -> Result<(Ends, TcpStream), Trouble> {
        let remote = match plan.peer.address {
            Some(address) => address,
            None => self.discover(plan).await?,
        };
        self.shared.update(|state| state.report.address = remote.to_string());
        let (port, password) = (plan.peer.port, plan.peer.password.as_ref());
        let failed = |error| Trouble::connecting(&error, (remote, port).into(), password.is_some());
        let ends = Ends::find(plan.source, remote, plan.link).map_err(failed)?;
        self.detect(ends, plan.peer.bfd)?;
        let connecting = ends.connect(port, password.map(|password| &password.key[..]));
        let connected = timeout(CONNECT_TIME, connecting).await;
        Ok((ends, connected.unwrap_or(Err(ErrorKind::TimedOut.into())).map_err(failed)?))
    }

    async fn discover(&mut self, plan: &Plan) -> Result<IpAddr, Trouble> {
        let link = plan.link.unwrap_or(0);
        let known = self.discovered.filter(|(earlier, _)| *earlier == link).map(|(_, ip)| ip);
        let patience = DISCOVERY_TIMES[usize::from(known.is_some())];
        let heard = timeout(patience, discovery::router_on(link, plan.mac)).await.ok();
        let heard = heard.transpose().map_err(Trouble::of_socket("router discovery"))?;
        let router = heard.or(known).ok_or_else(|| {
            let advice = "turn on router advertisements there, or set a link-local peerAddress";
            Trouble::new("NoRouter", format!("no router advertises itself on the link: {advice}"))
        })?;
        self.discovered = Some((link, router));
        Ok(router)
    }

    /// BFD outlasts connections, so that a router that holds our routes can tell if the node dies.
    fn detect(&mut self, ends: Ends, config: Option<bfd::Config>) -> Result<(), Trouble> {
        self.detector.take_if(|detector| detector.ends != ends || config.is_none());
        match (&self.detector, config) {
            (Some(detector), Some(config)) => drop(detector.config.send(config)),
            (None, Some(config)) => {
                let started = Detector::start(ends, config, self.keeper.clone());
                self.detector = Some(started.map_err(Trouble::of_socket("BFD"))?);
            }
            (_, None) => {}
        }
        self.note_bfd();
        Ok(())
    }

    async fn converse(
        &mut self,
        plan: &Plan,
        ends: Ends,
        stream: &mut TcpStream,
        session: &mut Session,
    ) -> Result<(), Trouble> {
        let (mut reader, mut writer) = stream.split();
        let mut buffer = vec![0; READ_BYTES];
        let mut earlier_failures = self.health().map_or(0, |health| health.failures);
        loop {
            self.shared.update(|state| state.advance(session))?;
            let closed = Trouble::closed(session.state() == State::Established);
            tokio::select! {
                biased;
                changed = self.orders.changed() => {
                    let next = changed.ok().and_then(|()| self.orders.borrow().clone().ok());
                    let Some(next) = next.as_ref().filter(|next| next.connects_as(plan)) else {
                        leave(session, plan, next.as_ref());
                        return Ok(());
                    };
                    self.detect(ends, next.peer.bfd)?;
                    earlier_failures = self.health().map_or(0, |health| health.failures);
                }
                health = next_health(&mut self.detector) => {
                    self.note_bfd();
                    if health.failures > earlier_failures {
                        session.cease(&Notification::BFD_DOWN);
                        return Err(Trouble::new("BFDDown", "BFD found the router unreachable"));
                    }
                }
                written = writer.write(session.output()), if !session.output().is_empty() => {
                    session.sent(written.map_err(|_| closed)?, Instant::now());
                }
                read = reader.read(&mut buffer) => {
                    let bytes = &buffer[..read.ok().filter(|count| *count > 0).ok_or(closed)?];
                    session.receive(bytes, &mut lock(&self.shared.state).rib, Instant::now())?;
                    // A router that sends a full table waits its turn with the other peers.
                    tokio::task::yield_now().await;
                }
                () = self.shared.has_routes.notified() => {}
                () = tokio::time::sleep_until(session.deadline().into()) => {}
            }
        }
    }

    fn health(&self) -> Option<Health> {
        self.detector.as_ref().map(|detector| *detector.health.borrow())
    }

    fn note_bfd(&self) {
        let bfd = self.health().map(|health| format!("{:?}", health.state)).unwrap_or_default();
        self.shared.update(|state| state.report.bfd = bfd);
    }

    fn note_end(&self, trouble: Option<&Trouble>) {
        self.note_bfd();
        self.shared.update(|Progress { report, sent_version, .. }| {
            let was_up = std::mem::take(&mut report.established_at) != 0;
            (*sent_version, report.routes, report.ipv4, report.ipv6) = (None, 0, false, false);
            if let Some(trouble) = trouble.filter(|new| was_up || new.message != report.message) {
                tracing::warn!(peer = report.peer, "no BGP session: {}", trouble.message);
                (report.reason, report.message) = (trouble.reason.into(), trouble.message.clone());
            }
        });
    }
}

impl Progress {
    fn advance(&mut self, session: &mut Session) -> Result<(), Trouble> {
        session.poll(&mut self.rib, Instant::now())?;
        if session.state() != State::Established {
            return Ok(());
        }
        let report = &mut self.report;
        if report.established_at == 0 {
            let (families, graceful) = (session.families(), session.is_graceful());
            tracing::info!(peer = report.peer, ?families, graceful, "BGP is established");
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            report.established_at = now.as_secs().max(1);
            report.establishments += 1;
            report.graceful_restart = graceful;
            [report.ipv4, report.ipv6] = Family::BOTH.map(|family| families.contains(&family));
        }
        if session.has_sent(&self.rib) {
            self.sent_version = Some(self.rib.version());
            report.routes = self.rib.announced() as u32;
        }
        Ok(())
    }
}

/// If the next connection is the same neighbour's, the router keeps our routes until it comes.
fn leave(session: &mut Session, plan: &Plan, next: Option<&Plan>) {
    let is_restart =
        |next: &Plan| next.is_same_neighbour(plan) && next.peer.restart_seconds.is_some();
    match next {
        Some(next) if session.is_graceful() && is_restart(next) => {}
        Some(_) => session.cease(&Notification::RECONFIGURED),
        None => session.cease(&Notification::DECONFIGURED),
    }
}

async fn next_health(detector: &mut Option<Detector>) -> Health {
    if let Some(Detector { health, .. }) = detector
        && health.changed().await.is_ok()
    {
        return *health.borrow();
    }
    std::future::pending().await
}
