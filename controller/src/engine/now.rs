//! The time, which the engine is given so that tests can control it.

use std::time::Instant;

use k8s_openapi::jiff::Timestamp;

#[derive(Clone, Copy)]
pub struct Now {
    pub wall: Timestamp,
    pub monotonic: Instant,
}
