//! When to announce an address: at once, a few more times in case of loss, and then periodically.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use lodestone_ebpf::{Ip, mix};

const REPEATS: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_secs(1), Duration::from_secs(4)];
/// The period is well within the five minutes after which most switches forget a MAC.
const INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Schedule {
    queue: BTreeSet<(Instant, Ip)>,
    /// When each address is next due, and how many times it has been announced.
    entries: HashMap<Ip, (Instant, usize)>,
}

impl Schedule {
    pub fn start(&mut self, ip: Ip, now: Instant) {
        self.put(ip, now, 0);
    }

    pub fn stop(&mut self, ip: Ip) -> Option<usize> {
        let (due, sent) = self.entries.remove(&ip)?;
        self.queue.remove(&(due, ip));
        Some(sent)
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.queue.first().map(|(due, _)| *due)
    }

    pub fn take_due(&mut self, now: Instant) -> Option<Ip> {
        let &(_, ip) = self.queue.first().filter(|(due, _)| *due <= now)?;
        let sent = self.stop(ip)?;
        let pause = match REPEATS.get(sent) {
            Some(pause) => *pause,
            // This pause depends on the address, so that addresses added together do not stay in a
            // burst.
            None if sent == REPEATS.len() => INTERVAL * (1 + mix(ip.0[1], 0) as u32 % 600) / 600,
            None => INTERVAL,
        };
        self.put(ip, now + pause, sent + 1);
        Some(ip)
    }

    fn put(&mut self, ip: Ip, due: Instant, sent: usize) {
        self.stop(ip);
        self.queue.insert((due, ip));
        self.entries.insert(ip, (due, sent));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn announces_at_once_then_soon_then_each_minute_until_stopped() {
        let (ip, start) = (Ip::v4([192, 0, 2, 1]), Instant::now());
        let mut schedule = Schedule::default();
        schedule.start(ip, start);
        let times = [(); 7].map(|()| {
            let due = schedule.next_due().unwrap();
            assert_eq!([schedule.take_due(due), schedule.take_due(due)], [Some(ip), None]);
            (due - start).as_millis()
        });
        assert_eq!(times[..4], [0, 100, 1100, 5100]);
        assert!(times[4] - times[3] <= 60_000);
        assert_eq!([times[5] - times[4], times[6] - times[5]], [60_000; 2]);
        schedule.stop(ip);
        assert_eq!(schedule.next_due(), None);
    }
}
