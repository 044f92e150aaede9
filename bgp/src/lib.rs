//! BGP for a speaker that only announces, and BFD. Nothing here has a socket or a clock: bytes and
//! the time go in, bytes and deadlines come out.
//!
//! ```text
//! routes ─▶ Rib ─▶ Session ◀─▶ one TCP connection      bfd::BfdSession ◀─▶ control packets
//! ```
//!
//! A [`Rib`] lasts as long as its peer is configured, and a [`Session`] as long as its connection.

pub mod bfd;
mod config;
mod failure;
mod message;
mod rib;
mod role;
mod route;
mod session;

pub use config::Config;
pub use failure::Failure;
pub use message::notification::Notification;
pub use rib::Rib;
pub use role::Role;
pub use route::{Attributes, IpFamily, NextHops};
pub use session::{Session, State};
