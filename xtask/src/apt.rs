//! The programs that come from the distribution, installed without starting their services.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::process::{Run, as_root};
use crate::progress;
use crate::workspace::find_program;

/// Programs that come from the distribution, each with its Debian package.
const SYSTEM_PROGRAMS: &[(&str, &str)] = &[
    ("bird", "bird2"),
    ("busybox", "busybox-static"),
    ("conntrack", "conntrack"),
    ("containerd", "containerd"),
    ("curl", "curl"),
    ("depmod", "kmod"),
    ("ethtool", "ethtool"),
    ("gobgpd", "gobgpd"),
    ("ip", "iproute2"),
    ("iperf3", "iperf3"),
    ("iptables", "iptables"),
    ("ipvsadm", "ipvsadm"),
    ("keepalived", "keepalived"),
    ("nft", "nftables"),
    ("nsenter", "util-linux"),
    ("openssl", "openssl"),
    ("promtool", "prometheus"),
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("runc", "runc"),
    ("sysctl", "procps"),
    ("tcpdump", "tcpdump"),
    ("vtysh", "frr"),
    ("xz", "xz-utils"),
];

/// The services that those packages bring, by package. The lab runs its own copies.
const SERVICES: [(&str, &str); 5] = [
    ("bird2", "bird"),
    ("frr", "frr"),
    ("gobgpd", "gobgpd"),
    ("keepalived", "keepalived"),
    ("prometheus", "prometheus"),
];

/// Debian's packages ask this script before they start a service.
const SERVICE_POLICY: &str = "/usr/sbin/policy-rc.d";

/// Installs the packages whose programs are missing.
pub fn install_system_programs() -> Result<()> {
    let missing = SYSTEM_PROGRAMS.iter().filter(|(program, _)| find_program(program).is_none());
    let (programs, packages): (Vec<&str>, Vec<&str>) = missing.copied().unzip();
    if programs.is_empty() {
        return Ok(());
    }
    ensure!(
        find_program("apt-get").is_some(),
        "install these programs with your package manager: {}",
        programs.join(", ")
    );
    progress::step(format_args!("Installing with apt: {}", packages.join(", ")));
    let apt = || {
        let mut apt = as_root("env");
        apt.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-o", "DPkg::Lock::Timeout=300"]);
        apt
    };
    // One unreachable source fails the update, though the others may have all that we need.
    if let Err(error) = apt().arg("update").read() {
        eprintln!("warning: {error:#}");
    }
    let mut install = apt();
    install.args(["install", "--yes", "--no-install-recommends"]).args(&packages);
    let services = SERVICES.iter().filter(|(package, _)| packages.contains(package));
    without_services(services.map(|(_, service)| *service), || install.read().map(drop))
}

/// Keeps `install` from starting any service, and leaves these disabled.
fn without_services<'a>(
    services: impl Iterator<Item = &'a str>,
    install: impl FnOnce() -> Result<()>,
) -> Result<()> {
    // A machine that already has a policy script keeps it.
    let needs_policy = !Path::new(SERVICE_POLICY).exists();
    if needs_policy {
        let mut write = as_root("install");
        write.args(["--mode=755", "/dev/stdin", SERVICE_POLICY]).feed("#!/bin/sh\nexit 101\n")?;
    }
    let installed = install();
    if needs_policy {
        as_root("rm").arg(SERVICE_POLICY).read()?;
    }
    installed?;
    for service in services {
        if find_program("systemctl").is_some() {
            as_root("systemctl").args(["disable", service]).read()?;
        } else if Path::new("/etc/init.d").join(service).exists() {
            as_root("update-rc.d").args([service, "disable"]).read()?;
        }
    }
    Ok(())
}
