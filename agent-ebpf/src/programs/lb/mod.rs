//! Load balancing: a packet for a public address is steered to the pod's node, and translated there.

mod affinity;
mod daisy_chain;
mod decision;
mod deliver;
mod frontend;
mod local;
mod one_to_one;
pub mod reply;
mod serve;
mod steer;

pub use self::frontend::look_up_cached;
pub use self::serve::serve;
pub use self::steer::is_from_a_peer;
