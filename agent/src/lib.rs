//! Lodestone's node agent.
//!
//! ```text
//! controller ─▶ desired ──┐
//! rtnetlink ──▶ host ─────┤           ┌─▶ datapath   maps and hooks
//! runtime ────▶ pods ─────┼─▶ plan ───┼─▶ routing    BGP and BFD
//! probes ─────▶ liveness ─┘           └─▶ attract    gratuitous ARP and NDP
//! ```
//!
//! `desired` and `plan` do no I/O. `programmer` applies plans, `agent` is one turn of the loop,
//! and `run` is the loop.

mod agent;
mod attract;
mod controller;
pub mod datapath;
mod desired;
mod errands;
mod fast_path;
mod faults;
mod files;
pub mod host;
mod http;
pub mod inspect;
mod liveness;
mod metrics;
mod next_hops;
mod plan;
mod pods;
mod preflight;
pub mod programmer;
pub mod routing;
pub mod run;
mod uplinks;

pub use plan::Sandbox;
pub use plan::buckets::NodeId;
