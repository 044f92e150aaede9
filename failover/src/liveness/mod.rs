//! Failure detection among nodes. It runs in rounds: what was heard goes in, and what to send comes out.
//!
//! Each node probes the next few nodes on a ring, so its traffic does not grow with the cluster.
//! It suspects a peer that misses several probes, and gossips to all that the peer is lost. It does
//! so only if it has heard a third party on the same link meanwhile: the gateway or, where there is
//! none, another node. A node that hears nobody concludes that it is itself cut off.
//!
//! Every type is generic over `N`, the node's identifier, whose order is the order of the ring.

mod action;
mod detector;
mod link;
#[cfg(test)]
mod simulation;
mod timers;

pub use self::action::Action;
pub use self::detector::FailureDetector;
pub use self::link::{Incarnations, ProbedSegment};
pub use self::timers::Timers;
