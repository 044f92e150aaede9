//! The real agent on real links. The controller is a fake, so that the same tests can run under
//! emulation on other kernels.
//!
//! ```text
//! outside: the client, and the node's router ── the node: the agent ── the pod: an echo server
//! ```

mod controller;
mod guest;
mod links;
mod namespace;
mod site;
mod startup;
