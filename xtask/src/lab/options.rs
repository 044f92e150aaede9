//! The choices that shape a lab.

use clap::Args;
use serde::{Deserialize, Serialize};

use super::host::MAX_NODES;
use super::{Cni, Fabric, Host, ProxyMode};
use crate::cargo::Profile;
use crate::image::Image;

const DEFAULT_NODES: u8 = 3;

#[derive(Args, Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    /// How many nodes to start
    #[arg(long, default_value_t = DEFAULT_NODES, value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_NODES)))]
    pub nodes: u8,
    /// The pod network
    #[arg(long, value_enum, default_value_t)]
    pub cni: Cni,
    /// The network between the nodes and the router
    #[arg(long, value_enum, default_value_t)]
    pub fabric: Fabric,
    /// How kube-proxy writes its rules
    #[arg(long, value_enum, default_value_t, conflicts_with = "no_kube_proxy")]
    pub proxy_mode: ProxyMode,
    /// Run no kube-proxy
    #[arg(long)]
    pub no_kube_proxy: bool,
    /// Set a chart value, as `helm --set` does
    #[arg(long, value_name = "KEY=VALUE", conflicts_with = "bare")]
    pub set: Vec<String>,
    /// Run release builds
    #[arg(long)]
    pub release: bool,
    /// Start the cluster without Lodestone
    #[arg(long)]
    pub bare: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            nodes: DEFAULT_NODES,
            cni: Cni::default(),
            fabric: Fabric::default(),
            proxy_mode: ProxyMode::default(),
            no_kube_proxy: false,
            set: Vec::new(),
            release: false,
            bare: false,
        }
    }
}

impl Options {
    pub fn profile(&self) -> Profile {
        if self.release { Profile::Release } else { Profile::Debug }
    }

    /// The images that must have been built. A bare lab has Lodestone's too, to install by hand.
    pub fn images(&self) -> &'static [Image] {
        &[Image::Pause, Image::Toolbox, Image::Lodestone]
    }

    pub(super) fn node_hosts(&self) -> impl Iterator<Item = Host> + use<> {
        (1..=self.nodes).map(Host::Node)
    }

    pub(super) fn hosts(&self) -> impl Iterator<Item = Host> + use<> {
        [Host::Client, Host::Router, Host::Switch, Host::Control]
            .into_iter()
            .chain(self.node_hosts())
    }
}
