//! The lab's pod networks. Each has a module, and this one chooses among them.

mod agents;
pub mod cilium;
pub mod ebpf;
pub mod multus;
pub mod reference;
mod supplied;
mod vxlan;

use anyhow::Result;

use self::agents::Agents;
use super::{Cni, Options};

impl Cni {
    /// The ranges that hold every pod's addresses.
    pub fn cluster_cidrs(self) -> [&'static str; 2] {
        match self {
            Self::Cilium => cilium::POOLS,
            Self::Ebpf => ebpf::POOLS,
            _ => reference::CLUSTER_CIDRS,
        }
    }

    /// Whether it runs from files that the user supplies.
    pub fn is_supplied(self) -> bool {
        matches!(self, Self::Cilium | Self::Multus)
    }

    pub(super) fn agents(self) -> Option<Agents> {
        match self {
            Self::Cilium => Some(cilium::AGENTS),
            Self::Multus => Some(multus::AGENTS),
            _ => None,
        }
    }
}

/// Installs a CNI that runs as pods.
pub(super) fn deploy(options: &Options) -> Result<()> {
    match options.cni {
        Cni::Cilium => cilium::install(options),
        Cni::Multus => multus::install(options),
        _ => Ok(()),
    }
}

pub(super) fn wait_until_ready(options: &Options) -> Result<()> {
    match options.cni {
        Cni::Cilium => cilium::wait_until_ready(options),
        Cni::Multus => multus::wait_until_ready(options),
        _ => Ok(()),
    }
}

/// Prepares one node for the pod network, before its kubelet starts.
pub(super) fn install(node: u8, options: &Options) -> Result<()> {
    match options.cni {
        // Cilium's own agent does this, once it is deployed.
        Cni::Cilium => Ok(()),
        Cni::Ebpf => ebpf::install(node, options),
        _ => reference::install(node, options),
    }
}
