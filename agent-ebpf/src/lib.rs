//! What the eBPF programs and the agent share: the keys and values of the maps.
//!
//! Every type is `Pod`, so the compiler refuses implicit padding.

#![no_std]

mod address;
mod bfd;
mod counters;
mod flow;
mod frontend;
pub mod frontend_cache;
mod net;
mod node;
mod offload;
pub mod prefilter;
mod prefix;
mod probe;
mod punt;
mod snat;

pub use address::{AddressEntry, AddressMode, LocalPod, PublicAddress, SnatMode};
pub use bfd::{BfdPacket, BfdSession};
pub use counters::{DropReason, Traffic, Usage};
pub use flow::{Ending, Flow, FlowRole, FlowState, Tuple};
pub use frontend::{
    Affinity, BUCKETS_PER_PAGE, ChainHop, ChainPage, Frontend, FrontendKey, SourceList,
};
pub use frontend_cache::CachedFrontend;
pub use net::{Endpoint, Ip, Mac, Port, Protocol, Tick, mix};
pub use node::{MAX_NODES, NodeSlot, Peer, ThisNode, Uplink, tunnel};
pub use offload::{OffloadPath, OffloadedFlow};
pub use prefix::PrefixKey;
pub use probe::{Probe, ProbeKey};
pub use punt::{Notification, PUNT_ETHER_TYPE, Punt};
pub use snat::{Blocks, CHECKED_PRIORITY, MAX_POD_LINKS, PodLink};

/// The version in the pinned maps' path. Raise it when a key or a value changes. The agent's
/// `migration` module says which changes it can migrate.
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
    AddressEntry, BfdSession, Blocks, PrefixKey, Endpoint, Flow, Frontend, FrontendKey, Ip, Uplink, ThisNode, Mac,
    Peer, PodLink, Port, CachedFrontend, ChainPage, OffloadedFlow, Traffic, Tuple, Usage
}
