//! How often nodes probe each other, from which the time to notice a loss follows.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timers {
    /// The length of a round while every peer answers.
    pub interval: Duration,
}

impl Timers {
    pub const DEFAULT: Self = Self { interval: Duration::from_millis(20) };
    pub const FASTEST: Self = Self { interval: Duration::from_millis(4) };
    /// A node that is cut off must notice that in well under a second.
    pub const SLOWEST: Self = Self { interval: Duration::from_millis(200) };

    /// The length of a round just after a miss. Shorter rounds then cost nothing while all is well.
    pub fn retry(self) -> Duration {
        self.interval / 3
    }

    /// How long a peer must be silent to be suspected: one round, and two retries.
    pub fn silence_to_suspect(self) -> Duration {
        self.interval + 2 * self.retry()
    }
}
