//! The `ebpf` pod network on a node. Its daemon and CNI plugin are one binary, `xtask/pod-network`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::vxlan::{VXLAN_MTU, route_over_vxlan};
use crate::image;
use crate::lab::control_plane::SERVICE_CIDRS;
use crate::lab::daemon::Daemon;
use crate::lab::{Fabric, Family, Host, Options, on_disk};
use crate::process::Run;

/// The pod ranges. Like Cilium's pools, they differ from the Nodes' `podCIDRs`.
pub(super) const POOLS: [&str; 2] = ["10.128.0.0/16", "fd00:128::/32"];

/// The first address of a node's pod range.
fn pod_network(node: u8, family: Family) -> String {
    match family {
        Family::V4 => format!("10.128.{node}.0"),
        Family::V6 => format!("fd00:128:{node}::"),
    }
}

pub(super) fn install(node: u8, options: &Options) -> Result<()> {
    let (built, installed) = (image::pod_network(options.profile()), binary(Host::Node(node)));
    installed.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::copy(&built, installed).with_context(|| format!("cannot copy {}", built.display()))?;
    route_over_vxlan(node, (1..=options.nodes).filter(|other| *other != node), pod_network)
}

/// Starts the daemon, unless it is running.
pub fn boot(host: Host, options: &Options) -> Result<()> {
    let Host::Node(node) = host else { return Ok(()) };
    let mut command = host.command(binary(host));
    command.args(["--uplink", &Fabric::current().home_of(host).link(host)]);
    command.args(["--mtu", &VXLAN_MTU.to_string()]);
    command.args(["--cluster", &POOLS.join(","), "--cluster", SERVICE_CIDRS]);
    for family in Family::BOTH {
        command.arg(format!("--addresses={}", host.address(family)));
        command.arg(format!("--pods={}/{}", pod_network(node, family), family.subnet_length()));
        for address in options.node_hosts().map(|node| node.address(family)) {
            command
                .arg(format!("--cluster={address}/{}", if address.is_ipv4() { 32 } else { 128 }));
        }
    }
    // The daemon runs outside the mount namespace in which the node's disk has its own paths.
    daemon(host).start(command.arg("--conf-dir").arg(on_disk(host, "/etc/cni/net.d")))
}

/// Stops the daemon, and detaches the programs by removing their pins.
pub fn power_off(host: Host) -> Result<()> {
    daemon(host).stop()?;
    host.command("rm").args(["-rf", "/sys/fs/bpf/pod-network"]).read().map(drop)
}

fn daemon(host: Host) -> Daemon {
    Daemon::new(host, "pod-network")
}

fn binary(host: Host) -> PathBuf {
    on_disk(host, "/opt/cni/bin").join(image::POD_NETWORK)
}
