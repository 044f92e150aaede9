//! Provisioners for backends other than Lodestone's agents, and the suite that any must pass.
//!
//! To write one in Rust, implement [`Backend`] and call [`serve`], as `examples/purelb.rs` does.

pub mod aws;
pub mod cilium;
mod cloud;
pub mod conformance;
pub mod gcp;
pub mod metallb;
mod parameters;
pub mod pin_only;
mod server;

pub use lodestone_proto::provisioner as contract;

pub use self::parameters::parameters;
pub use self::server::{Backend, serve};

/// Builds the annotations or labels of a [`contract::PinRule`].
pub fn marks<const N: usize>(
    pairs: [(&str, &str); N],
) -> std::collections::BTreeMap<String, String> {
    pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
}
