//! The task of one BFD session. Once the session is up, the keeper answers the router, and this
//! task only looks at when it last did.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lodestone_bgp::bfd::{Config, Packet, Session, State};
use tokio::net::UdpSocket;
use tokio::sync::watch;

use super::keeper::{BfdOffload, Kept};
use super::sockets::{BFD_SOURCE_PORTS, Ends};

const PORT_ATTEMPTS: usize = 16;
/// So that a flood cannot keep the timers from running.
const PACKETS_AT_A_TIME: usize = 64;
/// The word that a session ends on purpose goes this often, in case one is lost.
const FAREWELLS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub struct Health {
    pub state: State,
    pub failures: u64,
}

/// Dropping it tells the router that BFD is being turned off.
pub struct Detector {
    pub ends: Ends,
    pub config: watch::Sender<Config>,
    pub health: watch::Receiver<Health>,
}

struct Task {
    ends: Ends,
    session: Session,
    receiver: UdpSocket,
    sender: std::net::UdpSocket,
    source_port: u16,
    keeper: Arc<BfdOffload>,
    /// What the keeper answers with.
    answer: Option<Packet>,
}

impl Detector {
    pub fn start(ends: Ends, config: Config, keeper: Arc<BfdOffload>) -> io::Result<Self> {
        let receiver = ends.bfd_receiver()?;
        let kept = keeper.inherit(&ends);
        // A session keeps its source port (RFC 5881, 4).
        let random = std::iter::repeat_with(|| fastrand::u16(BFD_SOURCE_PORTS));
        let ports = kept.iter().map(|kept| kept.source_port).chain(random);
        let bound = ports.take(PORT_ATTEMPTS).find_map(|port| ends.bfd_sender(port).ok());
        let sender = bound.ok_or(io::ErrorKind::AddrInUse)?;
        let source_port = sender.local_addr()?.port();
        let session = match &kept {
            Some(kept) => Session::resume(config, kept.ours, kept.theirs, kept.heard_at),
            None => Session::new(config, random_discriminator()?),
        };
        let (configs, configured) = watch::channel(config);
        let (published, health) = watch::channel(Health { state: session.state(), failures: 0 });
        let answer = kept.map(|kept| kept.ours);
        let task = Task { ends, session, receiver, sender, source_port, keeper, answer };
        tokio::spawn(task.run(configured, published));
        Ok(Self { ends, config: configs, health })
    }
}

/// Unguessable, since it is all that tells the router's packets from a neighbour's forgeries.
fn random_discriminator() -> io::Result<u32> {
    let mut bytes = [0; 4];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u32::from_ne_bytes(bytes).max(1))
}

impl Task {
    async fn run(mut self, mut configs: watch::Receiver<Config>, health: watch::Sender<Health>) {
        loop {
            self.turn();
            let before = *health.borrow();
            let failures = before.failures + u64::from(self.session.take_failure());
            let now = Health { state: self.session.state(), failures };
            if now != before {
                tracing::info!(router = %self.ends.remote, "BFD is {:?}", now.state);
                health.send_replace(now);
            }
            let deadline =
                self.session.deadline().unwrap_or(Instant::now() + Duration::from_secs(1));
            tokio::select! {
                _ = self.receiver.readable() => tokio::task::consume_budget().await,
                () = tokio::time::sleep_until(deadline.into()) => {}
                changed = configs.changed() => match changed {
                    Ok(()) => self.session.reconfigure(*configs.borrow_and_update()),
                    Err(_) => break,
                },
            }
        }
        self.keeper.release(self.session.discriminator());
        self.session.shut_down();
        if let Some(farewell) = self.session.poll(Instant::now()) {
            (0..FAREWELLS).for_each(|_| self.send(farewell));
        }
    }

    /// Takes in all that has arrived before it judges, so that our own delays fail no session.
    fn turn(&mut self) {
        let now = Instant::now();
        if let Some(kept) = self.answer.and_then(|ours| self.keeper.get(ours.my_discriminator)) {
            self.session.kept(kept.theirs, kept.heard_at);
        }
        let mut buffer = [0; u8::MAX as usize];
        for _ in 0..PACKETS_AT_A_TIME {
            let Ok(length) = self.receiver.try_recv(&mut buffer) else { break };
            if let Some(packet) = Packet::read(&buffer[..length]) {
                self.session.receive(packet, Instant::now());
            }
        }
        let due: Vec<_> = std::iter::from_fn(|| self.session.poll(now)).collect();
        // First, so that the keeper never contradicts what we send.
        self.instruct_keeper();
        due.into_iter().for_each(|packet| self.send(packet));
    }

    fn instruct_keeper(&mut self) {
        let wanted = self.session.to_keep();
        if self.answer == wanted.map(|(ours, ..)| ours) {
            return;
        }
        self.answer = wanted.map(|(ours, ..)| ours);
        let Some((ours, theirs, heard_at)) = wanted else {
            return self.keeper.release(self.session.discriminator());
        };
        let kept = Kept { source_port: self.source_port, ours, theirs, heard_at };
        if let Err(error) = self.keeper.keep(&self.ends, &kept) {
            tracing::warn!(router = %self.ends.remote, "BFD will not outlive the agent: {error:#}");
        }
    }

    fn send(&self, packet: Packet) {
        // A packet that cannot be sent is a lost packet, which is what BFD is there to notice.
        let _ = self.sender.send_to(&packet.to_bytes(), self.ends.bfd_destination());
    }
}
