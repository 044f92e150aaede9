//! The harness of the cluster scenarios; `docs/lab.md` shows how to write one.
//!
//! Steps panic when they fail, so that scenarios need no error handling. Steps that a scenario may
//! expect to fail, such as probes and `try_` methods, return a `Result`.

mod attracting;
mod bpffs;
mod capture;
mod class;
mod cluster;
mod daemon;
mod fake_metallb;
mod foreign_program;
pub mod generator;
mod guest;
pub mod kubevirt;
pub mod manifest;
mod metrics;
pub mod migration;
mod netns;
pub mod oversized;
mod plugin;
mod probe;
mod readiness;
mod report;
pub mod routers;
mod routes;
mod scenario;
mod server;
mod udp_stream;
mod wait;
mod workloads;

pub use xtask::lab::{Family, Host, Lab};

pub use crate::attracting::{routers_next_hop, until_held, until_lost};
pub use crate::bpffs::private_bpffs;
pub use crate::capture::{Capture, CapturedFrame};
pub use crate::class::Class;
pub use crate::cluster::{Namespace, Object};
pub use crate::daemon::Daemon;
pub use crate::foreign_program::ForeignProgram;
pub use crate::guest::Guest;
pub use crate::metrics::Metrics;
pub use crate::netns::{Netns, TemporaryChange, partition};
pub use crate::plugin::PluginOutput;
pub use crate::probe::{Connection, Page, Probe, neighbour, pattern};
pub use crate::readiness::{RunningPod, ingress};
pub use crate::routes::{next_hops, route_details, until_routed};
pub use crate::scenario::{Exclusive, Scenario};
pub use crate::server::Server;
pub use crate::udp_stream::{LossReport, UdpStream};
pub use crate::wait::{eventually, unblock};
pub use crate::workloads::{Attached, OpenConnections, Workloads};
