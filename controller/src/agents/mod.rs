//! The controller's dealings with agents: how they find and trust it, and the stream that steers
//! them.

mod auth;
pub mod board;
mod certificates;
pub mod classify;
pub mod discovery;
pub mod probe_key;
pub mod server;
pub mod tls;
mod turns;
