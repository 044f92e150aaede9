//! Exponential back-off with jitter.

use std::ops::Range;
use std::time::Duration;

pub struct Backoff {
    shortest: Duration,
    longest: Duration,
    /// Each pause is multiplied by a random factor in this range, so that nodes do not retry in step.
    jitter: Range<f32>,
    next: Duration,
}

impl Backoff {
    pub const fn new(shortest: Duration, longest: Duration, jitter: Range<f32>) -> Self {
        Self { shortest, longest, jitter, next: shortest }
    }

    pub fn next_pause(&mut self) -> Duration {
        let Range { start, end } = self.jitter;
        let pause = self.next.mul_f32(start + (end - start) * fastrand::f32());
        self.next = self.longest.min(self.next * 2);
        pause
    }

    pub fn reset(&mut self) {
        self.next = self.shortest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_longest_until_a_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5), 0.5..0.75);
        for base in [1.0, 2.0, 4.0, 5.0, 5.0] {
            assert!((0.5..=0.75).contains(&(backoff.next_pause().as_secs_f32() / base)));
        }
        backoff.reset();
        assert!(backoff.next_pause() < Duration::from_secs(1));
    }
}
