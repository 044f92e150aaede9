//! What the eBPF programs and the agent share: the keys and values of the maps.
//!
//! Every type is `Pod`, so the compiler refuses implicit padding.

#![no_std]

mod address;
mod bfd;
mod counters;
mod flow;
mod net;
mod node;
mod outbound;
mod probe;
pub mod quick;
mod shortcut;
pub mod sieve;
mod state;

pub use address::{Address, Exit, Pod, Public, Service};
pub use bfd::{BfdPacket, BfdSession};
pub use counters::{DropReason, Traffic, Usage};
pub use flow::{Ending, Flow, FlowRole, FlowState, Tick, Tuple};
pub use net::{Ip, Mac, Port, Protocol, mix};
pub use node::{ERRAND_ETHER_TYPE, Errand, Note, ThisNode, tunnel};
pub use outbound::{Blocks, CHECKED_PRIORITY, Destination, MAX_POD_LINKS, PodLink};
pub use probe::{Probe, ProbeKey};
pub use quick::QuickPort;
pub use shortcut::{Shortcut, Way};
pub use state::{
    Affinity, BUCKETS_PER_PAGE, Endpoint, Frontend, FrontendKey, Hop, Link, MAX_NODES, NodeSlot,
    Peer, SearchPage, SourceList,
};

/// Names the maps' layouts in the pins' path. Raise it when a key or value changes: the agent's
/// `migration` module says what may.
pub const LAYOUT_VERSION: u32 = 1;

#[cfg(not(target_arch = "bpf"))]
macro_rules! stored_in_maps {
    ($($name:ty),*) => {$(
        const _: () = { const fn is_pod<T: bytemuck::Pod>() {} is_pod::<$name>() };
        // SAFETY: the line above proves that any bytes are a valid value.
        unsafe impl aya::Pod for $name {}
    )*};
}

#[cfg(not(target_arch = "bpf"))]
stored_in_maps! {
    Address, BfdSession, Blocks, Destination, Endpoint, Flow, Frontend, FrontendKey, Ip, Link, ThisNode, Mac,
    Peer, PodLink, Port, QuickPort, SearchPage, Shortcut, Traffic, Tuple, Usage
}
