//! The choices that shape a lab.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::host::MAX_NODES;
use super::paths::options_file;
use super::{Fabric, Host};
use crate::cargo::Profile;
use crate::image::Image;

/// The environment variable that names the directory when `--cni-dir` does not.
pub const CNI_DIR_VARIABLE: &str = "LODESTONE_CNI_DIR";

const DEFAULT_NODES: u8 = 3;

#[derive(Args, Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    /// How many nodes to start
    #[arg(long, default_value_t = DEFAULT_NODES, value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_NODES)))]
    pub nodes: u8,
    /// The pod network
    #[arg(long, value_enum, default_value_t)]
    pub cni: Cni,
    /// The directory that holds Cilium's or Multus's own files; docs/lab.md has its layout
    #[arg(long, value_name = "DIR", env = CNI_DIR_VARIABLE)]
    pub cni_dir: Option<PathBuf>,
    /// Set a value of Cilium's chart, as `helm --set` does
    #[arg(long, value_name = "KEY=VALUE")]
    pub cni_set: Vec<String>,
    /// How Cilium is set up
    #[arg(long, value_enum, default_value_t)]
    pub cilium_mode: CiliumMode,
    /// How Multus is deployed
    #[arg(long, value_enum, default_value_t)]
    pub multus_mode: MultusMode,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Cni {
    /// A routed veth for each pod, and routes between nodes, like kind's network
    #[default]
    Ptp,
    /// A bridge on each node, and routes between nodes, like Flannel's host-gw
    Bridge,
    /// A bridge on each node, and a VXLAN overlay, like Flannel's default
    Vxlan,
    /// Its own IPAM, an overlay, and eBPF host routing and masquerade, like Cilium
    Ebpf,
    /// Real Cilium, from `--cni-dir`
    Cilium,
    /// Real Multus, from `--cni-dir`, in front of `ptp`
    Multus,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum CiliumMode {
    /// The chart's defaults: VXLAN, kube-proxy, and masquerade in iptables
    #[default]
    Default,
    /// No kube-proxy, with Services, masquerade and host routing in eBPF
    Ebpf,
    /// Routes between the nodes in place of VXLAN
    Native,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum MultusMode {
    /// A daemon on each node, which a small plugin calls
    #[default]
    Thick,
    /// One plugin that does all the work
    Thin,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum ProxyMode {
    #[default]
    Nftables,
    Iptables,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            nodes: DEFAULT_NODES,
            cni: Cni::default(),
            cni_dir: None,
            cni_set: Vec::new(),
            cilium_mode: CiliumMode::default(),
            multus_mode: MultusMode::default(),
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
    /// Reads the options that the running lab was started with.
    pub(super) fn of_running_lab() -> Result<Self> {
        ensure!(Host::Control.is_up(), "no lab is running: start one with `cargo xtask lab up`");
        let options = fs::read(options_file())
            .context("the lab has not finished starting: wait, or run `cargo xtask lab down`")?;
        Ok(serde_json::from_slice(&options)?)
    }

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
