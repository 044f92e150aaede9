//! What Lodestone's binaries tell operators.

pub mod log;
pub mod metrics;
