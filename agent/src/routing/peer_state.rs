//! The state that a peer's task shares with the agent's loop: its RIB, and its report.

use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use ipnet::IpNet;
use lodestone_bgp::{Attributes, IpFamily, Rib, Session, State};
use lodestone_proto::agent as wire;
use tokio::sync::Notify;

use super::session_error::SessionError;
use crate::util::lock;

pub struct PeerState {
    state: Mutex<Progress>,
    pub has_routes: Notify,
    report_changed: Arc<Notify>,
}

#[derive(Default)]
pub struct Progress {
    rib: Rib,
    pub report: wire::Session,
    /// The version of the RIB that the present session has sent in full.
    pub sent_version: Option<u64>,
}

impl PeerState {
    pub fn new(name: &str, report_changed: Arc<Notify>) -> Self {
        let report = wire::Session { peer: name.into(), ..Default::default() };
        let state = Mutex::new(Progress { report, ..Progress::default() });
        Self { state, has_routes: Notify::new(), report_changed }
    }

    pub fn set_routes(&self, routes: impl Iterator<Item = (IpNet, Option<Arc<Attributes>>)>) {
        let rib = &mut lock(&self.state).rib;
        let before = rib.version();
        routes.for_each(|(prefix, attributes)| rib.set(prefix, attributes));
        if rib.version() != before {
            self.has_routes.notify_one();
        }
    }

    /// Returns the session's report, and whether the router has been sent every route.
    pub fn report(&self) -> (wire::Session, bool) {
        let state = lock(&self.state);
        (state.report.clone(), state.sent_version == Some(state.rib.version()))
    }

    pub fn with_rib<T>(&self, work: impl FnOnce(&mut Rib) -> T) -> T {
        work(&mut lock(&self.state).rib)
    }

    /// Wakes the agent's loop if the change is one that it reports.
    pub fn update<T>(&self, change: impl FnOnce(&mut Progress) -> T) -> T {
        let mut state = lock(&self.state);
        let before = (state.report.clone(), state.sent_version);
        let result = change(&mut state);
        if (&state.report, state.sent_version) != (&before.0, before.1) {
            self.report_changed.notify_one();
        }
        result
    }
}

impl Progress {
    pub fn advance(&mut self, session: &mut Session) -> Result<(), SessionError> {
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
            [report.ipv4, report.ipv6] = IpFamily::BOTH.map(|family| families.contains(&family));
        }
        if session.has_sent(&self.rib) {
            self.sent_version = Some(self.rib.version());
            report.routes = self.rib.announced() as u32;
        }
        Ok(())
    }
}
