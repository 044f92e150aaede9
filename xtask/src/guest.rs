//! Debian's kernels under QEMU, with no network and this machine's files as a read-only root.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::cache::{cache_dir, install_once};
use crate::process::{Run, as_root, command};
use crate::{progress, workspace};

/// The kernels under test: the oldest that Lodestone supports, and the first long-term one with
/// tcx.
pub const SERIES: [&str; 2] = ["6.1", "6.12"];
const PASSED: &str = "The guest's commands passed.";
const TIME_LIMIT: &str = "30m";

pub struct Kernel {
    dir: PathBuf,
    release: String,
}

impl Kernel {
    /// Downloads a kernel, once. Debian drops superseded builds, so the series' latest is taken.
    pub fn fetch(series: &str) -> Result<Self> {
        let dir = install_once(&cache_dir()?, "kernel", series, |dir| {
            let package = latest_package(series).or_else(|_| {
                as_root("apt-get").arg("update").read()?;
                latest_package(series)
            })?;
            progress::step(format_args!("Fetching {package}"));
            fs::create_dir_all(dir)?;
            command("apt-get").args(["download", &package]).current_dir(dir).read()?;
            let archive = only_entry(dir)?;
            command("dpkg-deb").arg("--extract").arg(&archive).arg(dir).read()?;
            fs::remove_file(archive)?;
            if !dir.join("lib").exists() {
                symlink("usr/lib", dir.join("lib"))?;
            }
            command("depmod").arg("--basedir").arg(dir).arg(release_in(dir)?).read().map(drop)
        })?;
        Ok(Self { release: release_in(&dir)?, dir })
    }

    /// Runs each command, which may start with `NAME=value` words, until one fails. Returns what
    /// they printed, and whether all passed.
    pub fn run(&self, commands: &[Vec<String>]) -> Result<(String, bool)> {
        progress::step(format_args!("Booting Linux {}", self.release));
        let quote = |word: &String| format!("'{}'", word.replace('\'', r"'\''"));
        let environment = "env PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run";
        let line = |words: &Vec<String>| {
            format!("{environment} {}\n", Vec::from_iter(words.iter().map(quote)).join(" "))
        };
        let archive = self.write_initrd(&commands.iter().map(line).collect::<String>())?;

        let mut qemu = command("timeout");
        qemu.args(["--foreground", TIME_LIMIT, "qemu-system-x86_64", "-accel", "tcg", "-m", "2G"]);
        // The guest's clock counts its instructions, so a busy machine trips none of its time-outs.
        qemu.args(["-icount", "shift=0"]);
        qemu.args([
            "-nic",
            "none",
            "-display",
            "none",
            "-serial",
            "stdio",
            "-no-reboot",
            "-virtfs",
        ]);
        qemu.arg("local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap");
        qemu.arg("-kernel").arg(self.dir.join(format!("boot/vmlinuz-{}", self.release)));
        // CPU mitigations and zeroing of memory would only slow the emulation down.
        qemu.arg("-initrd")
            .arg(archive)
            .args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off init_on_alloc=0"]);
        let output = format!("Linux {}:\n{}", self.release, qemu.read()?.replace('\r', ""));
        let passed = output.contains(PASSED);
        Ok((output, passed))
    }

    /// Writes the initial RAM disk.
    fn write_initrd(&self, commands: &str) -> Result<PathBuf> {
        let root = workspace::root().join("target/guests").join(&self.release);
        workspace::remove_dir(&root)?;
        let busybox = workspace::find_program("busybox").context("install busybox")?;
        let programs =
            [("init", include_bytes!("guest.sh").to_vec()), ("bin/busybox", fs::read(busybox)?)];
        for (name, content) in programs {
            workspace::write(&root.join(name), content)?;
            fs::set_permissions(root.join(name), fs::Permissions::from_mode(0o755))?;
        }
        symlink("busybox", root.join("bin/sh"))?;
        workspace::write(&root.join("commands"), commands)?;
        workspace::write(&root.join("kernel-dir"), self.dir.as_os_str().as_encoded_bytes())?;

        let mut modprobe = command("modprobe");
        modprobe
            .args(["--show-depends", "--all", "--set-version", &self.release, "--dirname"])
            .arg(&self.dir);
        let plan = modprobe.args(["virtio_pci", "9pnet_virtio", "9p"]).read()?;
        let mut copied = Vec::new();
        for module in plan.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim) {
            if !copied.contains(&module) {
                // `--force` passes a module that is not compressed through as it is.
                let plain =
                    command("xz").args(["--decompress", "--stdout", "--force", module]).output()?;
                workspace::write(
                    &root.join(format!("modules/{:02}.ko", copied.len())),
                    plain.stdout,
                )?;
                copied.push(module);
            }
        }
        let archive = root.with_added_extension("cpio");
        let names = command("find").arg(".").current_dir(&root).read()?;
        command("busybox")
            .args(["cpio", "-o", "-H", "newc", "-F"])
            .arg(&archive)
            .current_dir(&root)
            .feed(&names)?;
        Ok(archive)
    }
}

fn latest_package(series: &str) -> Result<String> {
    let pattern =
        format!(r"^linux-image-{}\.[0-9]+(-[0-9]+|\+deb[0-9]+)-amd64$", series.replace('.', r"\."));
    let found = command("apt-cache").args(["search", "--names-only", &pattern]).read();
    let found = found.context("the kernel tests need Debian's apt; run the other parts by name")?;
    let numbers = |name: &&str| {
        Vec::from_iter(name.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse::<u32>))
    };
    let latest = found.lines().filter_map(|line| line.split(' ').next()).max_by_key(numbers);
    latest.map(String::from).with_context(|| format!("apt has no Linux {series}; Debian 12 has"))
}

fn only_entry(dir: &Path) -> Result<PathBuf> {
    Ok(fs::read_dir(dir)?.next().with_context(|| format!("{} is empty", dir.display()))??.path())
}

fn release_in(dir: &Path) -> Result<String> {
    Ok(only_entry(&dir.join("lib/modules"))?
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into())
}
