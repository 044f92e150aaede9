//! Failover as pure state machines, with no sockets and no clock.
//!
//! - [`liveness`] decides which nodes are lost. Each agent runs it.
//! - [`succession`] decides from that which node attracts an address. The agents and the controller
//!   all run it, and reach the same answer.

pub mod liveness;
pub mod succession;
