//! The I/O with agents: how they find and trust the controller, and the gRPC stream that sends them
//! the desired state.

mod auth;
mod certificates;
pub mod classify;
pub mod desired_state;
pub mod discovery;
pub mod probe_key;
pub mod server;
mod source_limiter;
pub mod tls;
