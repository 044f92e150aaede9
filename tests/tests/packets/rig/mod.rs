//! The nodes that tests run packets through.

mod node;
mod pods;
mod segment;
mod snapshot;
mod variant;

pub use self::node::{LIMITS, Node, Outcome};
pub use self::pods::{NodeWithPods, identity, in_each_variant, reply_to, with_ports};
pub use self::segment::{carry, carry_past};
pub use self::snapshot::{NODES, PROBE_KEY, node_addresses, snapshot};
pub use self::variant::{VARIANTS, Variant};
