//! The choices that shape a lab.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use serde::{Deserialize, Serialize};

use super::host::MAX_NODES;
use super::{
    CNI_DIR_VARIABLE, CiliumMode, Cni, Fabric, Host, MultusMode, ProxyMode, cilium, multus,
};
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
    /// These options with what they imply, unless they conflict or the CNI's files are missing.
    pub fn checked(&self) -> Result<Self> {
        ensure!(
            self.cni == Cni::Cilium
                || (self.cilium_mode == CiliumMode::default() && self.cni_set.is_empty()),
            "--cilium-mode and --cni-set go with --cni cilium"
        );
        ensure!(
            self.cni == Cni::Multus || self.multus_mode == MultusMode::default(),
            "--multus-mode goes with --cni multus"
        );
        let no_kube_proxy = self.no_kube_proxy || self.cilium_mode == CiliumMode::Ebpf;
        ensure!(
            !no_kube_proxy || self.proxy_mode == ProxyMode::default(),
            "this lab has no kube-proxy, so leave out --proxy-mode"
        );
        if self.cni == Cni::Cilium {
            ensure!(
                self.fabric == Fabric::L2,
                "Cilium's pool of addresses overlaps this fabric's subnets: use --fabric l2"
            );
            cilium::files(self)?;
        }
        if self.cni == Cni::Multus {
            ensure!(!no_kube_proxy, "Multus needs kube-proxy to reach the API server");
            multus::files(self)?;
        }
        Ok(Self { no_kube_proxy, ..self.clone() })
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
