//! Pure functions from the desired state and the host to what the maps should hold.

pub mod address;
pub mod buckets;
pub mod egress_route;
mod inputs;
pub mod links;
pub mod narrowing;
mod node_id;
pub mod pod_ranges;
pub mod pods;
pub mod ports;
mod problem;
pub mod slots;

pub use self::inputs::{BgpRouter, BgpRouters, Incarnations, PlanInputs, Sandbox, Sandboxes};
pub use self::node_id::{NodeId, digest};
pub use self::problem::AddressProblem;
