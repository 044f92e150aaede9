//! Installs what the builds and the lab need. It does nothing when all is in place.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result, ensure};

use crate::process::{Run, as_root, command, is_root};
use crate::workspace::{self, find_program};
use crate::{cargo, progress};

/// Packages from conda-forge that share a prefix in the cache.
struct Environment {
    name: &'static str,
    packages: &'static [&'static str],
    flags: &'static [&'static str],
}

const CLUSTER: Environment = Environment {
    name: "cluster",
    packages: &[
        "cni-plugins=1.3.0",
        "etcd=3.4.16",
        "kubernetes-client=1.34.3",
        "kubernetes-helm=4.2.0",
        "kubernetes-node=1.34.3",
        "kubernetes-server=1.34.3",
        "shellcheck=0.11.0",
    ],
    flags: &[],
};

/// Only the tests need these.
const CHECKS: Environment = Environment {
    name: "checks",
    packages: &["actionlint=1.7.12", "flask", "flask-cors", "lua=5.5.0", "moto=5.1.22"],
    flags: &[],
};

/// The compiler of the eBPF programs, with the source of `core`. It is older than the one for
/// everything else, whose source and LLVM conda-forge does not have yet. It links with the
/// machine's C compiler, so it needs none of its dependencies.
const EBPF_RUST: Environment = Environment {
    name: "ebpf-rust",
    packages: &["rust=1.96.0", "rust-std-x86_64-unknown-linux-gnu=1.96.0", "rust-src=1.96.0"],
    flags: &["--no-deps"],
};

/// bpf-linker reads that compiler's bitcode, so its LLVM must be no older than the compiler's.
const LLVM: Environment = Environment { name: "llvm", packages: &["llvmdev=22.1.2"], flags: &[] };
const BPF_LINKER_VERSION: &str = "0.13.0";
const BPF_LINKER_FEATURE: &str = "llvm-22";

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

pub fn run() -> Result<()> {
    install(false)
}

pub fn for_tests() -> Result<()> {
    install(true)
}

fn install(for_tests: bool) -> Result<()> {
    ensure!(
        is_root() || find_program("sudo").is_some(),
        "install sudo, or run as root: the lab creates network namespaces"
    );
    let cache = cache_dir()?;
    fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
    // Several checkouts share the cache.
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;

    install_system_programs()?;
    let tools = workspace::tools();
    link(&CLUSTER.install(&cache)?, &tools.join("cluster"))?;
    if for_tests {
        link(&CHECKS.install(&cache)?, &tools.join("checks"))?;
    }
    // `cargo install` builds in a checkout of its own, and finds the second.
    for tools in [tools, cache.join("tools")] {
        link(&EBPF_RUST.install(&cache)?, &tools.join("ebpf-rust"))?;
        link(&install_bpf_linker(&cache)?, &tools.join("bin/bpf-linker"))?;
    }
    Ok(())
}

pub(crate) fn cache_dir() -> Result<PathBuf> {
    let configured = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let base = configured
        .filter(|dir| dir.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("set HOME or XDG_CACHE_HOME: tools are cached there")?;
    Ok(base.join("lodestone"))
}

fn install_system_programs() -> Result<()> {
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
    // A machine that has a policy keeps it.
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

impl Environment {
    fn install(&self, cache: &Path) -> Result<PathBuf> {
        let packages = self.packages.join(", ");
        install_once(cache, self.name, &packages, |prefix| {
            let conda = ["micromamba", "mamba", "conda"].into_iter().find_map(find_program);
            // Shell integration leaves only a function on PATH, and the program in a variable.
            let conda = conda
                .or_else(|| ["MAMBA_EXE", "CONDA_EXE"].iter().find_map(env::var_os).map(Into::into))
                .context(
                    "install micromamba (or conda): Kubernetes and LLVM come from conda-forge",
                )?;
            progress::step(format_args!("Installing from conda-forge: {packages}"));
            command(conda)
                .args([
                    "create",
                    "--yes",
                    "--quiet",
                    "--override-channels",
                    "--channel=conda-forge",
                ])
                .arg("--prefix")
                .arg(prefix)
                .args(self.flags)
                .args(self.packages)
                .read()
                .map(drop)
        })
    }
}

fn install_bpf_linker(cache: &Path) -> Result<PathBuf> {
    let llvm = LLVM.install(cache)?;
    // The linker finds libLLVM by this path when it runs.
    let recipe = format!("{BPF_LINKER_VERSION} {}", llvm.display());
    let root = install_once(cache, "bpf-linker", &recipe, |root| {
        progress::step(format_args!("Building bpf-linker {BPF_LINKER_VERSION}"));
        let mut path = llvm.join("bin:").into_os_string();
        path.push(workspace::search_path());
        cargo::command("install")
            .args(["bpf-linker", "--version", BPF_LINKER_VERSION, "--locked"])
            .args(["--no-default-features", "--features", BPF_LINKER_FEATURE, "--root"])
            .arg(root)
            .env("LLVM_PREFIX", &llvm)
            .env("PATH", path)
            .read()
            .map(drop)
    })?;
    Ok(root.join("bin/bpf-linker"))
}

/// Fills a directory of the cache unless a run has finished doing so. Each recipe has its own
/// directory, so checkouts with different pins do not disturb each other.
pub(crate) fn install_once(
    cache: &Path,
    name: &str,
    recipe: &str,
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let dir = cache.join(format!("{name}-{}", &crate::image::sha256(recipe.as_bytes())[..8]));
    let finished = dir.join(".installed");
    if !finished.exists() {
        workspace::remove_dir(&dir)?;
        install(&dir)?;
        workspace::write(&finished, recipe)?;
    }
    Ok(dir)
}

/// Leaves a correct link alone, because touching it would rebuild the eBPF programs.
pub(crate) fn link(target: &Path, link: &Path) -> Result<()> {
    if fs::read_link(link).is_ok_and(|current| current == target) {
        return Ok(());
    }
    fs::create_dir_all(link.parent().context("a link has a directory")?)?;
    match fs::remove_file(link) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => symlink(target, link),
    }
    .with_context(|| format!("cannot create the link {}", link.display()))
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn an_install_is_repeated_only_if_it_failed_or_its_recipe_changed() {
        let cache = env::temp_dir().join(format!("lodestone-setup-{}", std::process::id()));
        let fail = |dir: &Path| {
            workspace::write(&dir.join("half"), "")?;
            bail!("the download broke off")
        };
        assert!(install_once(&cache, "tool", "1.0", fail).is_err());

        let dir = install_once(&cache, "tool", "1.0", |_| Ok(())).unwrap();
        assert!(!dir.join("half").exists());
        assert_eq!(install_once(&cache, "tool", "1.0", fail).unwrap(), dir);
        assert!(install_once(&cache, "tool", "2.0", fail).is_err());
        workspace::remove_dir(&cache).unwrap();
    }
}
