//! One BGP connection (RFC 4271), from the OPEN that we send to its end.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::{Duration, Instant};

use crate::message::open::{self, Open};
use crate::message::update::Writer;
use crate::message::{self, MessageType, received};
use crate::{Config, Failure, IpFamily, Notification, Rib, Role};

/// How long to wait for the peer's OPEN.
const OPEN_TIME: Duration = Duration::from_secs(30);
/// How long the peer may leave our bytes unread (RFC 9687), unless twice the hold time is longer.
const SEND_HOLD_TIME: Duration = Duration::from_secs(480);
/// Routes wait in the RIB, where later changes replace them, until the output is this short.
const OUTPUT_LOW_WATER: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    OpenSent,
    OpenConfirm,
    Established,
}

/// After any error, send what is left of [`Session::output`] and close the connection.
pub struct Session {
    config: Config,
    state: State,
    /// Present once the peer's OPEN is accepted.
    writer: Option<Writer>,
    is_graceful: bool,
    hold_time: Option<Duration>,
    heard_at: Instant,
    /// When the connection last took bytes, or had none to take.
    progressed_at: Instant,
    owes_end_of_rib: bool,
    /// Families that the peer has asked for again.
    refreshes: BTreeSet<IpFamily>,
    input: Vec<u8>,
    output: Vec<u8>,
}

impl Session {
    /// The RIB must be complete, since End-of-RIB follows its routes.
    pub fn new(config: Config, now: Instant) -> Self {
        let mut output = Vec::new();
        open::write(&config, &mut output);
        Self {
            config,
            state: State::OpenSent,
            writer: None,
            is_graceful: false,
            hold_time: Some(OPEN_TIME),
            heard_at: now,
            progressed_at: now,
            owes_end_of_rib: true,
            refreshes: BTreeSet::new(),
            input: Vec::new(),
            output,
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    /// Whether the peer keeps our routes if the connection closes with no NOTIFICATION.
    pub fn is_graceful(&self) -> bool {
        self.is_graceful
    }

    pub fn families(&self) -> BTreeSet<IpFamily> {
        self.writer.iter().flat_map(|writer| writer.next_hops.keys().copied()).collect()
    }

    /// Whether the connection has taken all that the RIB holds.
    pub fn has_sent(&self, rib: &Rib) -> bool {
        !self.owes_end_of_rib && rib.is_sent() && self.output.is_empty()
    }

    pub fn output(&self) -> &[u8] {
        &self.output
    }

    /// The connection has taken this much of the output.
    pub fn sent(&mut self, count: usize, now: Instant) {
        self.output.drain(..count);
        self.progressed_at = now;
    }

    /// Ends the session so that the peer drops our routes at once.
    pub fn cease(&mut self, why: &Notification) {
        why.write(&mut self.output);
    }

    pub fn receive(&mut self, bytes: &[u8], rib: &mut Rib, now: Instant) -> Result<(), Failure> {
        let mut input = mem::take(&mut self.input);
        input.extend(bytes);
        let mut rest = &input[..];
        while let Some((kind, body)) = message::next(&mut rest).map_err(|e| self.fail(e.into()))? {
            self.heard_at = now;
            self.handle(kind, body, rib).map_err(|failure| self.fail(failure))?;
        }
        self.input = rest.to_vec();
        Ok(())
    }

    /// When to call [`Session::poll`] if nothing else happens.
    pub fn deadline(&self) -> Instant {
        let own = self.keepalive_at().unwrap_or(self.progressed_at + self.send_hold_time());
        self.hold_time.map_or(own, |hold| own.min(self.heard_at + hold))
    }

    /// Runs the timers, and tops up the output. Call it after anything has happened.
    pub fn poll(&mut self, rib: &mut Rib, now: Instant) -> Result<(), Failure> {
        if self.hold_time.is_some_and(|hold| now >= self.heard_at + hold) {
            return Err(self.fail(Failure::HoldTimerExpired));
        }
        if !self.output.is_empty() && now >= self.progressed_at + self.send_hold_time() {
            return Err(self.fail(Failure::NotReading));
        }
        let was_idle = self.output.is_empty();
        self.write_routes(rib);
        if self.keepalive_at().is_some_and(|due| now >= due) {
            message::write_keepalive(&mut self.output);
        }
        if was_idle && (!self.output.is_empty() || self.hold_time.is_none()) {
            self.progressed_at = now;
        }
        Ok(())
    }

    /// No keepalive is due while output is waiting, as any message resets the peer's hold timer.
    fn keepalive_at(&self) -> Option<Instant> {
        let is_needed = self.state != State::OpenSent && self.output.is_empty();
        self.hold_time.filter(|_| is_needed).map(|hold| self.progressed_at + hold / 3)
    }

    fn send_hold_time(&self) -> Duration {
        SEND_HOLD_TIME.max(2 * self.hold_time.unwrap_or_default())
    }

    fn write_routes(&mut self, rib: &mut Rib) {
        let (State::Established, Some(writer)) = (self.state, &self.writer) else { return };
        // Refreshes wait until all is sent, so that a flood of them cannot outpace the peer's
        // reading.
        if rib.is_sent() && self.output.is_empty() {
            mem::take(&mut self.refreshes).into_iter().for_each(|family| rib.repeat(family));
        }
        while self.output.len() < OUTPUT_LOW_WATER
            && let Some((group, prefixes)) = rib.take(|group| writer.room(group))
        {
            writer.write(&group, &prefixes, &mut self.output);
        }
        if rib.is_sent() && mem::take(&mut self.owes_end_of_rib) {
            for family in writer.next_hops.keys() {
                writer.write_end_of_rib(*family, &mut self.output);
            }
        }
    }

    fn handle(&mut self, kind: MessageType, body: &[u8], rib: &mut Rib) -> Result<(), Failure> {
        let unexpected = |error: Notification| Err(error.with(&[kind as u8]).into());
        match (self.state, kind) {
            (_, MessageType::Notification) => return Err(self.notified(Notification::read(body))),
            (State::OpenSent, MessageType::Open) => self.accept(&Open::read(body)?)?,
            (State::OpenSent, _) => return unexpected(Notification::UNEXPECTED_IN_OPEN_SENT),
            (State::OpenConfirm, MessageType::Keepalive) => {
                self.state = State::Established;
                rib.open(self.families());
            }
            (State::OpenConfirm, _) => return unexpected(Notification::UNEXPECTED_IN_OPEN_CONFIRM),
            (_, MessageType::Open) => return unexpected(Notification::UNEXPECTED_IN_ESTABLISHED),
            (_, MessageType::Keepalive) => {}
            (_, MessageType::Update) => received::check(body)?,
            (_, MessageType::RouteRefresh) => {
                self.refreshes.extend(message::refreshed_family(body))
            }
        }
        Ok(())
    }

    fn accept(&mut self, open: &Open) -> Result<(), Failure> {
        let config = &self.config;
        if open.asn != config.peer_asn {
            return Err(Failure::WrongPeerAsn { expected: config.peer_asn, actual: open.asn });
        }
        let is_internal = config.local_asn == config.peer_asn;
        // An identifier must be non-zero, and unique within an AS (RFC 6286).
        if open.router_id.is_unspecified() || (is_internal && open.router_id == config.router_id) {
            return Err(Notification::BAD_IDENTIFIER.into());
        }
        // A router that names no role is accepted (RFC 9234, 4.2).
        if let Some(role) = config.role
            && open.roles.iter().any(|code| *code != role.opposite() as u8)
        {
            return Err(Failure::RoleMismatch);
        }
        let next_hop = |family| Some((family, config.next_hop(family, open.takes_ipv4_over_ipv6)?));
        let next_hops: BTreeMap<_, _> =
            open.families.iter().copied().filter_map(next_hop).collect();
        if next_hops.is_empty() {
            return Err(Failure::NoCommonFamily);
        }
        self.writer = Some(Writer {
            prepended_asn: (!is_internal).then_some(config.local_asn),
            only_to_customer: config.role.is_some_and(Role::marks_routes),
            four_byte_asns: open.four_byte_asns,
            next_hops,
            link_local: config.next_hops.link_local,
        });
        let hold_seconds = config.hold_seconds.min(open.hold_seconds);
        self.hold_time = (hold_seconds > 0).then(|| Duration::from_secs(hold_seconds.into()));
        self.is_graceful = config.restart_seconds.is_some() && open.helps_restart;
        self.state = State::OpenConfirm;
        message::write_keepalive(&mut self.output);
        Ok(())
    }

    fn notified(&self, notification: Notification) -> Failure {
        if notification.is(&Notification::BAD_PEER_AS) {
            Failure::WrongLocalAsn(self.config.local_asn)
        } else if notification.is(&Notification::ROLE_MISMATCH) {
            Failure::RoleRefused
        } else {
            Failure::Notified(notification)
        }
    }

    fn fail(&mut self, failure: Failure) -> Failure {
        failure.notification().inspect(|notification| self.cease(notification));
        failure
    }
}
