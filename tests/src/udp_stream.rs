//! A steady stream of numbered datagrams from the client, which measures loss during an event.

use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::ensure;
use socket2::SockRef;

use crate::{Host, eventually};

/// A stream's sender stops after this long, even if its scenario hangs.
const LIFETIME: Duration = Duration::from_secs(3600);

/// A running stream. It has its own threads, so that a busy scenario cannot slow it.
pub struct UdpStream {
    target: SocketAddr,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    datagrams: Mutex<Vec<Datagram>>,
    stopped: AtomicBool,
}

#[derive(Clone, Copy)]
struct Datagram {
    sent: SystemTime,
    answers: u32,
}

/// The loss and duplication among the datagrams of one period.
#[derive(Debug, Default)]
pub struct LossReport {
    pub lost: usize,
    pub duplicated: usize,
    /// The longest outage: the time between sending the two echoed datagrams that surround a run of
    /// lost ones.
    pub outage: Duration,
    pub outage_began: Option<SystemTime>,
}

impl UdpStream {
    /// Starts sending to `target`, which must echo UDP, and returns after the first echo.
    pub async fn start(target: SocketAddr, interval: Duration) -> Self {
        // The socket is not connected, so that an ICMP error counts as a loss and fails no call.
        let open = || UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0));
        let socket = Host::Client.within(open).expect("the lab is up").expect("a socket opens");
        socket.set_read_timeout(Some(Duration::from_millis(100))).expect("it takes a timeout");
        SockRef::from(&socket).set_recv_buffer_size(1 << 22).expect("it takes a size");
        let (udp_stream, socket) = (Self { target, shared: Arc::default() }, Arc::new(socket));
        let (shared, sender) = (udp_stream.shared.clone(), socket.clone());
        thread::spawn(move || shared.send(&sender, target, interval));
        let shared = udp_stream.shared.clone();
        thread::spawn(move || shared.receive(&socket, target));
        udp_stream.mark().await;
        udp_stream
    }

    /// Waits until a datagram that was sent after this call is answered, and returns its number.
    pub async fn mark(&self) -> usize {
        let next = self.shared.datagrams().len();
        eventually(&format!("{} answers", self.target), async || {
            let found =
                self.shared.datagrams()[next..].iter().position(|datagram| datagram.answers > 0);
            ensure!(found.is_some(), "it does not");
            Ok(next + found.unwrap_or_default())
        })
        .await
    }

    /// Waits until the target answers, and reports on all that was sent since `mark`.
    pub async fn since(&self, mark: usize) -> LossReport {
        let end = self.mark().await;
        // A second mark gives late echoes, which took another path, the time to arrive.
        self.mark().await;
        summarise(&self.shared.datagrams()[mark..=end])
    }
}

fn summarise(datagrams: &[Datagram]) -> LossReport {
    let answered: Vec<_> =
        datagrams.iter().enumerate().filter(|(_, datagram)| datagram.answers > 0).collect();
    let gaps = answered.windows(2).filter(|pair| pair[1].0 > pair[0].0 + 1).map(|pair| {
        let (before, after) = (pair[0].1.sent, pair[1].1.sent);
        (after.duration_since(before).unwrap_or_default(), Some(before))
    });
    let (outage, outage_began) = gaps.max().unwrap_or_default();
    let duplicated = datagrams.iter().filter(|datagram| datagram.answers > 1).count();
    LossReport { lost: datagrams.len() - answered.len(), duplicated, outage, outage_began }
}

impl Drop for UdpStream {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::Relaxed);
    }
}

impl Shared {
    fn datagrams(&self) -> MutexGuard<'_, Vec<Datagram>> {
        self.datagrams.lock().expect("no thread panics with the lock")
    }

    fn send(&self, socket: &UdpSocket, target: SocketAddr, interval: Duration) {
        let (mut due, end) = (Instant::now(), Instant::now() + LIFETIME);
        while !self.stopped.load(Ordering::Relaxed) && due < end {
            let mut datagrams = self.datagrams();
            let number = datagrams.len();
            datagrams.push(Datagram { sent: SystemTime::now(), answers: 0 });
            drop(datagrams);
            socket.send_to(&number.to_ne_bytes(), target).ok();
            due = (due + interval).max(Instant::now());
            thread::sleep(due.saturating_duration_since(Instant::now()));
        }
    }

    fn receive(&self, socket: &UdpSocket, target: SocketAddr) {
        let mut number = 0usize.to_ne_bytes();
        while !self.stopped.load(Ordering::Relaxed) {
            if let Ok((_, from)) = socket.recv_from(&mut number)
                && from.ip().to_canonical() == target.ip()
                && let Some(datagram) = self.datagrams().get_mut(usize::from_ne_bytes(number))
            {
                datagram.answers += 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_outage_is_the_longest_run_of_losses_and_not_a_pause_of_the_sender() {
        let at = |millis| SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
        let datagrams = [(0, 1), (1, 0), (2, 2), (50, 1), (51, 0), (52, 0), (53, 1)];
        let record =
            summarise(&datagrams.map(|(millis, answers)| Datagram { sent: at(millis), answers }));
        assert_eq!((record.lost, record.duplicated), (3, 1));
        assert_eq!((record.outage, record.outage_began), (Duration::from_millis(3), Some(at(50))));
    }
}
