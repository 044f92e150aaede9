//! The agents: which are connected, what they report, which of them speak BGP, and which nodes
//! still wait for one.

mod agents;
mod new_nodes;
pub mod peering;
mod report;
mod speakers;

pub use self::agents::Fleet;
#[cfg(test)]
pub use self::agents::RECONNECT_GRACE;
pub use self::new_nodes::{NewNodes, Taints};
pub use self::report::{AgentEvent, NodeState, link_from_proto};
