//! Installs what the builds and the lab need. It does nothing when all is in place.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::cache::{cache_dir, install_once};
use crate::process::{Run, command, is_root};
use crate::workspace::{self, find_program, link};
use crate::{apt, cargo, progress};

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

/// The tools that only the tests need.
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
    // The lock is needed because several checkouts share the cache.
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;

    apt::install_system_programs()?;
    let tools = workspace::tools();
    link(&CLUSTER.install(&cache)?, &tools.join("cluster"))?;
    if for_tests {
        link(&CHECKS.install(&cache)?, &tools.join("checks"))?;
    }
    // `cargo install` builds in a checkout of its own, and finds the tools in the cache.
    for tools in [tools, cache.join("tools")] {
        link(&EBPF_RUST.install(&cache)?, &tools.join("ebpf-rust"))?;
        link(&install_bpf_linker(&cache)?, &tools.join("bin/bpf-linker"))?;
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
