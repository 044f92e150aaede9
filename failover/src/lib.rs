//! Failover, with no sockets and no clock.

pub mod succession;
