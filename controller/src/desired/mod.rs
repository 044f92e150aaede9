//! The desired state that agents are sent, built one revision at a time from what has changed.

mod changes;
mod nodes;
pub mod outbound;
mod pods;
pub mod routing;
mod selectors;

pub use self::changes::{Changes, ListedPod};
pub use self::nodes::ListedNodes;
pub use self::outbound::Outbound;
