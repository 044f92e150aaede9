//! The harness of the cluster scenarios; `docs/lab.md` shows how to write one.
//!
//! Steps panic when they fail, so a scenario reads as its story. Those that a scenario may expect
//! to fail, such as probes and `try_` calls, return a `Result`.

mod capture;
mod cluster;
mod daemon;
mod estate;
mod foreign;
pub mod generator;
mod holders;
pub mod kubevirt;
pub mod manifest;
mod metrics;
pub mod migration;
pub mod oversized;
mod place;
mod plugin;
mod probe;
mod pulse;
mod report;
pub mod routers;
mod routes;
mod scenario;
mod server;
mod stand_in;
mod wait;
mod workload;

pub use xtask::lab::{Family, Host, Lab};

pub use crate::capture::{Capture, Frame};
pub use crate::cluster::{Namespace, Object};
pub use crate::daemon::Daemon;
pub use crate::estate::{Attached, Estate, Held};
pub use crate::foreign::Foreign;
pub use crate::holders::{Class, routers_next_hop, until_held, until_lost};
pub use crate::metrics::Metrics;
pub use crate::place::{Change, Guest, Place, partition};
pub use crate::plugin::Output;
pub use crate::probe::{Connection, Page, Probe, neighbour};
pub use crate::pulse::{Pulse, Record};
pub use crate::routes::{next_hops, route_details, until_routed};
pub use crate::scenario::{Exclusive, Scenario};
pub use crate::server::Server;
pub use crate::wait::{eventually, unblock};
pub use crate::workload::{RunningPod, ingress};
