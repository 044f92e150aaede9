//! Runs the compiler of the eBPF programs. Build scripts and `cargo xtask test lint` include this file.
//!
//! The programs need `core` built from source, and a linker that reads their compiler's bitcode. So
//! they have a compiler of their own, which `cargo xtask setup` installs. `aya-build` cannot call
//! it, as that knows only rustup's toolchains.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const TARGET: &str = "bpfel-unknown-none";

/// A Cargo subcommand for the programs, with the pinned compiler in `tools`.
pub fn cargo(subcommand: &str, tools: &Path, arch: &str) -> Command {
    let compiler = tools.join("ebpf-rust/bin");
    let flags = [
        format!("--cfg=bpf_target_arch=\"{arch}\""),
        format!("-Clinker={}", tools.join("bin/bpf-linker").display()),
        "-Ctarget-cpu=v3".into(),
        "-Clink-arg=--btf".into(),
        // Otherwise each small `memset` is a call that writes a byte at a time.
        "-Clink-arg=--disable-expand-memcpy-in-order".into(),
    ];
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path = [compiler.clone()].into_iter().chain(env::split_paths(&inherited));
    // Cargo would find rustup's Clippy before its own.
    let mut cargo = Command::new(match subcommand {
        "clippy" => compiler.join("cargo-clippy"),
        _ => compiler.join("cargo"),
    });
    cargo
        .args([subcommand, "--package=lodestone-ebpf", "--features=programs", "--locked"])
        .args(["--ignore-rust-version", "-Zbuild-std=core", "--target", TARGET])
        .env("PATH", env::join_paths(path).expect("the directories came from a PATH"))
        .env("CARGO", compiler.join("cargo"))
        .env("RUSTC", compiler.join("rustc"))
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env_remove("LD_LIBRARY_PATH")
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    cargo
}

/// For a build script: compiles the program `name` into `$OUT_DIR/<name>.o`.
#[allow(dead_code, reason = "the linter needs only `cargo`")]
pub fn compile(name: &str) -> ExitCode {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    // A build script runs in its package's directory, and xtask's helpers are a level deeper.
    let up = if Path::new("../agent-ebpf").exists() { ".." } else { "../.." };
    let workspace = Path::new(&variable("CARGO_MANIFEST_DIR")).join(up);
    let out = PathBuf::from(variable("OUT_DIR"));
    // All profiles and Clippy share one build, at the top of Cargo's target directory.
    let is_top = |dir: &&Path| dir.join("CACHEDIR.TAG").exists();
    let target_dir = out.ancestors().find(is_top).unwrap_or(&out).join("ebpf");
    println!("cargo::rerun-if-changed={up}/agent-ebpf");
    println!("cargo::rerun-if-changed={up}/Cargo.lock");

    // `cargo install` builds in a checkout of its own, which has only the cache's links.
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    let tools = Some(workspace.join("target/tools")).filter(|tools| tools.exists());
    let tools = tools.unwrap_or_else(|| cache.unwrap_or_default().join("lodestone/tools"));
    let built = tools.canonicalize().and_then(|tools| {
        cargo("build", &tools, &variable("CARGO_CFG_TARGET_ARCH"))
            .current_dir(&workspace)
            .args(["--bin", name, "--profile=bpf", "--target-dir"])
            .arg(&target_dir)
            .status()
    });
    if !built.is_ok_and(|status| status.success()) {
        println!(
            "cargo::error=the eBPF programs did not build; \
             `cargo xtask setup` installs their compiler and linker"
        );
        return ExitCode::FAILURE;
    }
    let object = target_dir.join(TARGET).join("bpf").join(name);
    std::fs::copy(object, out.join(name).with_extension("o")).expect("cargo built the object");
    ExitCode::SUCCESS
}
