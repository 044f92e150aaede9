//! The ways by which a packet leaves the node, or skips its stack.

pub mod egress_route;
pub mod fib;
pub mod offload;
pub mod tunnel;
