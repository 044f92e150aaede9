//! One BFD session (RFC 5880, 6.8).
//!
//! While a session is up, it can be offloaded: something else answers each of the peer's packets
//! with a fixed one. One answer per packet must then be the right rate, so the session asks for the
//! same interval in both directions, which is the longest of its own and the peer's two.

use std::mem;
use std::time::{Duration, Instant};

use super::{BfdState, ControlPacket, Diagnostic, Timers};

/// The shortest interval for a session that is not up.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    pub interval: Duration,
    pub multiplier: u8,
}

impl Config {
    fn idle_timers(self) -> Timers {
        Timers { desired_min_tx: self.interval.max(IDLE_INTERVAL), required_min_rx: self.interval }
    }
}

pub struct BfdSession {
    config: Config,
    discriminator: u32,
    state: BfdState,
    diagnostic: Diagnostic,
    timers: Timers,
    /// During a poll sequence, the timers that the peer may still be going by.
    earlier_timers: Option<Timers>,
    /// The peer's last packet, until the detection time passes.
    heard: Option<(ControlPacket, Instant)>,
    /// When the last periodic packet went, and what share of the interval to wait after it.
    sent: Option<(Instant, f32)>,
    owes_final: bool,
    has_failed: bool,
    jitter: fastrand::Rng,
}

impl BfdSession {
    /// The discriminator must be random, unique on this node, and not 0.
    pub fn new(config: Config, discriminator: u32) -> Self {
        Self {
            config,
            discriminator,
            state: BfdState::Down,
            diagnostic: Diagnostic::NONE,
            timers: config.idle_timers(),
            earlier_timers: None,
            heard: None,
            sent: None,
            owes_final: false,
            has_failed: false,
            jitter: fastrand::Rng::with_seed(discriminator.into()),
        }
    }

    /// Resumes a session that the offload has kept up by answering with `ours`.
    pub fn resume(
        config: Config,
        ours: ControlPacket,
        theirs: ControlPacket,
        heard_at: Instant,
    ) -> Self {
        let mut session = Self::new(config, ours.my_discriminator);
        (session.state, session.timers) = (BfdState::Up, ours.timers);
        session.earlier_timers = ours.is_poll.then_some(ours.timers);
        session.on_offloaded_packet(theirs, heard_at);
        session
    }

    pub fn state(&self) -> BfdState {
        self.state
    }

    pub fn discriminator(&self) -> u32 {
        self.discriminator
    }

    /// Whether the path has failed since the last call. A peer that turns BFD off is not a failure
    /// (RFC 5882, 3.2).
    pub fn take_failure(&mut self) -> bool {
        mem::take(&mut self.has_failed)
    }

    pub fn reconfigure(&mut self, config: Config) {
        self.config = config;
        self.negotiate();
    }

    /// Tells the peer that the session ends on purpose.
    pub fn shut_down(&mut self) {
        self.enter(BfdState::AdminDown, Diagnostic::ADMINISTRATIVELY_DOWN);
    }

    pub fn receive(&mut self, packet: ControlPacket, now: Instant) {
        if ![0, self.discriminator].contains(&packet.your_discriminator) {
            return;
        }
        self.heard = Some((packet, now));
        if packet.is_final {
            self.earlier_timers = None;
        }
        match (self.state, packet.state) {
            (BfdState::AdminDown, _) => return,
            (BfdState::Init | BfdState::Up, BfdState::AdminDown)
            | (BfdState::Up, BfdState::Down) => {
                self.has_failed |= packet.state == BfdState::Down;
                self.enter(BfdState::Down, Diagnostic::NEIGHBOUR_SIGNALLED_DOWN);
            }
            (BfdState::Down, BfdState::Down) => self.enter(BfdState::Init, self.diagnostic),
            (BfdState::Down, BfdState::Init) | (BfdState::Init, BfdState::Init | BfdState::Up) => {
                self.enter(BfdState::Up, Diagnostic::NONE);
            }
            _ => self.negotiate(),
        }
        self.owes_final |= packet.is_poll;
    }

    /// If the session can be offloaded: the packet to answer with, the peer's last packet, and when
    /// that came.
    pub fn to_offload(&self) -> Option<(ControlPacket, ControlPacket, Instant)> {
        let (theirs, heard_at) = self.heard?;
        let can_offload = self.state == BfdState::Up && self.transmit_interval().is_some();
        can_offload.then(|| (self.packet(), theirs, heard_at))
    }

    /// Takes in a packet that the offload has answered. The session then sends only if the peer's
    /// next packet is late.
    pub fn on_offloaded_packet(&mut self, packet: ControlPacket, at: Instant) {
        if self.heard.is_none_or(|(_, heard_at)| at > heard_at) {
            self.sent = Some((at, 1.25));
            self.receive(ControlPacket { is_poll: false, is_final: false, ..packet }, at);
        }
    }

    /// When to call [`BfdSession::poll`] if no packet comes.
    pub fn deadline(&self) -> Option<Instant> {
        self.expires_at().into_iter().chain(self.transmit_at()).min()
    }

    /// Runs the timers. Call it after anything has happened, until it has no more to send.
    pub fn poll(&mut self, now: Instant) -> Option<ControlPacket> {
        if self.expires_at().is_some_and(|expiry| now >= expiry) {
            self.heard = None;
            if matches!(self.state, BfdState::Init | BfdState::Up) {
                self.has_failed |= self.state == BfdState::Up;
                self.enter(BfdState::Down, Diagnostic::DETECTION_TIME_EXPIRED);
            }
        }
        if mem::take(&mut self.owes_final) {
            return Some(ControlPacket { is_poll: false, is_final: true, ..self.packet() });
        }
        if self.sent.is_some() && self.transmit_at().is_none_or(|due| now < due) {
            return None;
        }
        let longest = if self.config.multiplier == 1 { 0.9 } else { 1.0 };
        self.sent = Some((now, 0.75 + (longest - 0.75) * self.jitter.f32()));
        Some(self.packet())
    }

    fn enter(&mut self, state: BfdState, diagnostic: Diagnostic) {
        // Clearing `sent` makes the new state go out at once.
        (self.state, self.diagnostic, self.sent) = (state, diagnostic, None);
        self.negotiate();
    }

    fn negotiate(&mut self) {
        let (BfdState::Up, Some((peer, _))) = (self.state, self.heard) else {
            (self.timers, self.earlier_timers) = (self.config.idle_timers(), None);
            return;
        };
        let theirs = peer.timers.desired_min_tx.max(peer.timers.required_min_rx);
        // Until the peer is up, it advertises its slow idle timers, which must not be adopted.
        let theirs = if peer.state == BfdState::Up { theirs } else { Duration::ZERO };
        let interval = self.config.interval.max(theirs);
        let desired = Timers { desired_min_tx: interval, required_min_rx: interval };
        if self.earlier_timers.is_none() && desired != self.timers {
            self.earlier_timers = Some(mem::replace(&mut self.timers, desired));
        }
    }

    /// Returns `None` if the peer wants no periodic packets.
    fn transmit_interval(&self) -> Option<Duration> {
        let earlier = self.earlier_timers.unwrap_or(self.timers);
        let ours = self.timers.desired_min_tx.min(earlier.desired_min_tx);
        let Some((peer, _)) = self.heard else { return Some(ours) };
        let in_demand_mode = peer.wants_demand_mode
            && (self.state, peer.state) == (BfdState::Up, BfdState::Up)
            && self.earlier_timers.is_none();
        let theirs = peer.timers.required_min_rx;
        (!in_demand_mode && !theirs.is_zero()).then(|| ours.max(theirs))
    }

    fn transmit_at(&self) -> Option<Instant> {
        let (sent_at, share) = self.sent?;
        Some(sent_at + self.transmit_interval()?.mul_f32(share))
    }

    fn expires_at(&self) -> Option<Instant> {
        let (peer, heard_at) = self.heard?;
        let earlier = self.earlier_timers.unwrap_or(self.timers);
        let ours = self.timers.required_min_rx.max(earlier.required_min_rx);
        Some(heard_at + ours.max(peer.timers.desired_min_tx) * peer.multiplier.into())
    }

    fn packet(&self) -> ControlPacket {
        ControlPacket {
            state: self.state,
            diagnostic: self.diagnostic,
            is_poll: self.earlier_timers.is_some(),
            is_final: false,
            // The offload outlives BGP, so a router must not take a BFD failure for a graceful
            // restart.
            is_control_plane_independent: true,
            wants_demand_mode: false,
            multiplier: self.config.multiplier,
            my_discriminator: self.discriminator,
            your_discriminator: self.heard.map_or(0, |(peer, _)| peer.my_discriminator),
            timers: self.timers,
        }
    }
}
