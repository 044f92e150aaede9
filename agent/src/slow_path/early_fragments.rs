//! Holds fragments that arrive before the first fragment, which has the ports. Each is reinjected
//! at growing intervals, until the programs accept it or its time is up.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const HOLD_TIME: Duration = Duration::from_secs(2);
const MAX_BYTES: usize = 4 << 20;
/// This many bytes cover a fragment's addresses, identifier and offset, unless it has many
/// extension headers.
const IDENTIFYING_BYTES: usize = 80;

#[derive(Default)]
pub struct EarlyFragments {
    hasher: RandomState,
    first_seen: HashMap<u64, Instant>,
    /// Each fragment's link and bytes, by when it is due.
    waiting: BTreeMap<(Instant, u64), (u32, Vec<u8>)>,
    bytes: usize,
}

impl EarlyFragments {
    /// Returns false if the fragment is dropped, for its age or for lack of room.
    pub fn hold(&mut self, link: u32, packet: &[u8], now: Instant) -> bool {
        if self.first_seen.len() == self.first_seen.capacity() {
            self.first_seen.retain(|_, seen| now < *seen + 2 * HOLD_TIME);
        }
        let id = self.hasher.hash_one(&packet[..packet.len().min(IDENTIFYING_BYTES)]);
        let age = now - *self.first_seen.entry(id).or_insert(now);
        if age > HOLD_TIME || self.bytes + packet.len() > MAX_BYTES {
            self.first_seen.remove(&id);
            return false;
        }
        self.bytes += packet.len();
        let replaced = self.waiting.insert((now + age.max(FIRST_PAUSE), id), (link, packet.into()));
        self.bytes -= replaced.map_or(0, |(_, packet)| packet.len());
        true
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.waiting.first_key_value().map(|((due, _), _)| *due)
    }

    pub fn take_due(&mut self, now: Instant) -> Option<(u32, Vec<u8>)> {
        let due = self.waiting.first_entry().filter(|entry| entry.key().0 <= now)?.remove();
        self.bytes -= due.1.len();
        Some(due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fragment_whose_first_never_comes_is_given_up_after_a_few_tries() {
        let (mut early, start) = (EarlyFragments::default(), Instant::now());
        let (mut now, mut tries) = (start, 0);
        while early.hold(1, b"fragment", now) {
            assert_eq!(early.take_due(now), None);
            now = early.next_due().unwrap();
            assert_eq!(early.take_due(now), Some((1, b"fragment".into())));
            tries += 1;
        }
        assert_eq!((tries, (now - start).as_millis(), early.bytes), (12, 2048, 0));
    }
}
