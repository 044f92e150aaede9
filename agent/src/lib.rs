//! Lodestone's node agent.
//!
//! ```text
//! controller ─▶ desired ──┐
//! rtnetlink ──▶ host ─────┤           ┌─▶ datapath   maps and hooks
//! runtime ────▶ pods ─────┼─▶ plan ───┼─▶ routing    BGP and BFD
//! probes ─────▶ liveness ─┘           └─▶ attract    gratuitous ARP and NDP
//! ```
//!
//! A module imports only from the rows below its own.
//!
//! | Module | Job |
//! | --- | --- |
//! | `commands` | The subcommands. `commands::run` starts every part, and is the event loop |
//! | `agent` | One turn of that loop: take in an event, reconcile, and report to the controller |
//! | `pods`, `slow_path`, `offload` | Admitting new pods; punted packets; flow offload |
//! | `conflicts`, `source_filter` | Testing the network: for other hosts with our addresses, and for switches that filter |
//! | `status` | Faults, metrics and health endpoints |
//! | `controller`, `liveness`, `routing`, `attract` | Talking to the controller, nodes, routers and the segment |
//! | `programmer` | Applies plans to the maps, for what has changed |
//! | `datapath` | The eBPF programs, their hooks and their maps |
//! | `plan` | What the maps should hold. No I/O |
//! | `desired` | The controller's updates, parsed and merged. No I/O |
//! | `host` | The node's links, routes and neighbours, and raw frames |
//! | `util` | Back-off, reference counts and files |

mod agent;
mod attract;
pub mod commands;
mod conflicts;
mod controller;
pub mod datapath;
mod desired;
pub mod host;
mod liveness;
mod offload;
mod plan;
mod pods;
pub mod programmer;
pub mod routing;
mod slow_path;
mod source_filter;
mod status;
mod util;

pub use plan::{NodeId, Sandbox};
