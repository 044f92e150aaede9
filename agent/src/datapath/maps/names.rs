//! The pinned names of the maps whose name does not say what they hold.
//!
//! An upgraded agent adopts maps by these names, and metrics show some of them, so they never change.

pub const UNCONFIRMED_FLOWS: &str = "RECENT";
pub const OVERFLOW_FLOWS: &str = "SURGE";
pub const PREFILTER: &str = "SIEVE";
pub const FRONTEND_CACHE: &str = "QUICK_PORTS";
pub const FRONTEND_CACHE_INDEX: &str = "QUICK_INDEX";
pub const DAISY_CHAINS: &str = "SEARCH";
pub const OFFLOADED_FLOWS: &str = "SHORTCUTS";
pub const OFFLOAD_REQUESTS: &str = "UNOPENED";
pub const NOTIFICATIONS: &str = "NOTES";
