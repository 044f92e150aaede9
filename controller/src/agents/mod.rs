//! The controller's dealings with agents: how they find and trust it, and the stream that steers
//! them.

mod auth;
mod certificates;
pub mod classify;
pub mod desired_state;
pub mod discovery;
pub mod probe_key;
pub mod server;
mod source_limiter;
pub mod tls;
