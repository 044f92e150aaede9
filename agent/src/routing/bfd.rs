//! The task of one BFD session. Once the session is up, the eBPF programs answer the router, and
//! this task only checks when they last did.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lodestone_bgp::bfd::{BfdSession, BfdState, Config, ControlPacket};
use tokio::net::UdpSocket;
use tokio::sync::watch;

use super::bfd_offload::{BfdOffload, OffloadedSession};
use super::sockets::{BFD_SOURCE_PORTS, SessionEnds};

const PORT_ATTEMPTS: usize = 16;
/// Bounds the packets read in one turn, so that a flood cannot starve the timers.
const PACKETS_AT_A_TIME: usize = 64;
/// How many times the final AdminDown packet is sent, in case one is lost.
const ADMIN_DOWN_REPEATS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub struct Health {
    pub state: BfdState,
    pub failures: u64,
}

/// The handle to a BFD task. Dropping it tells the router that BFD is being turned off.
pub struct BfdHandle {
    pub ends: SessionEnds,
    pub config: watch::Sender<Config>,
    pub health: watch::Receiver<Health>,
}

struct BfdTask {
    ends: SessionEnds,
    session: BfdSession,
    receiver: UdpSocket,
    sender: std::net::UdpSocket,
    source_port: u16,
    offload: Arc<BfdOffload>,
    /// The packet that the programs answer with, while the session is offloaded.
    answer: Option<ControlPacket>,
}

impl BfdHandle {
    pub fn start(ends: SessionEnds, config: Config, offload: Arc<BfdOffload>) -> io::Result<Self> {
        let receiver = ends.bfd_receiver()?;
        let offloaded = offload.inherit(&ends);
        // A session keeps its source port (RFC 5881, 4).
        let random = std::iter::repeat_with(|| fastrand::u16(BFD_SOURCE_PORTS));
        let ports = offloaded.iter().map(|offloaded| offloaded.source_port).chain(random);
        let bound = ports.take(PORT_ATTEMPTS).find_map(|port| ends.bfd_sender(port).ok());
        let sender = bound.ok_or(io::ErrorKind::AddrInUse)?;
        let source_port = sender.local_addr()?.port();
        let session = match &offloaded {
            Some(offloaded) => {
                BfdSession::resume(config, offloaded.ours, offloaded.theirs, offloaded.heard_at)
            }
            None => BfdSession::new(config, random_discriminator()?),
        };
        let (configs, configured) = watch::channel(config);
        let (published, health) = watch::channel(Health { state: session.state(), failures: 0 });
        let answer = offloaded.map(|offloaded| offloaded.ours);
        let task = BfdTask { ends, session, receiver, sender, source_port, offload, answer };
        tokio::spawn(task.run(configured, published));
        Ok(Self { ends, config: configs, health })
    }
}

/// The discriminator must be unguessable, as nothing else tells the router's packets from
/// forgeries.
fn random_discriminator() -> io::Result<u32> {
    let mut bytes = [0; 4];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u32::from_ne_bytes(bytes).max(1))
}

impl BfdTask {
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
        self.offload.release(self.session.discriminator());
        self.session.shut_down();
        if let Some(admin_down) = self.session.poll(Instant::now()) {
            (0..ADMIN_DOWN_REPEATS).for_each(|_| self.send(admin_down));
        }
    }

    /// Reads what has arrived before it runs the timers, so that our own delays fail no session.
    fn turn(&mut self) {
        let now = Instant::now();
        if let Some(offloaded) =
            self.answer.and_then(|ours| self.offload.get(ours.my_discriminator))
        {
            self.session.on_offloaded_packet(offloaded.theirs, offloaded.heard_at);
        }
        let mut buffer = [0; u8::MAX as usize];
        for _ in 0..PACKETS_AT_A_TIME {
            let Ok(length) = self.receiver.try_recv(&mut buffer) else { break };
            if let Some(packet) = ControlPacket::read(&buffer[..length]) {
                self.session.receive(packet, Instant::now());
            }
        }
        let due: Vec<_> = std::iter::from_fn(|| self.session.poll(now)).collect();
        // The offload is updated before sending, so that its answers never contradict our packets.
        self.update_offload();
        due.into_iter().for_each(|packet| self.send(packet));
    }

    fn update_offload(&mut self) {
        let to_offload = self.session.to_offload();
        if self.answer == to_offload.map(|(ours, ..)| ours) {
            return;
        }
        self.answer = to_offload.map(|(ours, ..)| ours);
        let Some((ours, theirs, heard_at)) = to_offload else {
            return self.offload.release(self.session.discriminator());
        };
        let offloaded = OffloadedSession { source_port: self.source_port, ours, theirs, heard_at };
        if let Err(error) = self.offload.insert(&self.ends, &offloaded) {
            tracing::warn!(router = %self.ends.remote, "BFD will not outlive the agent: {error:#}");
        }
    }

    fn send(&self, packet: ControlPacket) {
        // A packet that cannot be sent is a lost packet, which is what BFD is there to notice.
        let _ = self.sender.send_to(&packet.to_bytes(), self.ends.bfd_destination());
    }
}
