//! Which combinations of options can make a lab.

use anyhow::{Result, ensure};

use super::cni::{cilium, multus};
use super::{CiliumMode, Cni, Fabric, MultusMode, Options, ProxyMode};

impl Options {
    /// Returns these options with what they imply, or fails if they conflict or the CNI's files are
    /// missing.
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
}
