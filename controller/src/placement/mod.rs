//! Plans each address: its ports and endpoints, the nodes that announce it, each node's source
//! ports, and whether it is served yet. [`planner::plan`] is the entry point.

mod announce;
pub mod checks;
mod context;
mod elected;
mod election;
mod index;
mod l2;
mod plan;
pub mod planner;
pub mod port_blocks;
pub mod readiness;
mod routes;
mod shares;

pub use self::index::Placements;
pub use self::plan::{AddressPlan, Serving};
