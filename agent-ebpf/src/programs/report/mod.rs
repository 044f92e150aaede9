//! What the programs tell the agent: counters, notifications and punted packets.

pub mod count;
pub mod notify;
pub mod punt;
pub mod rate_limit;
