//! A host's namespaces: creating them, running things in them, and finding their processes.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, panic, thread};

use anyhow::{Context, Result};
use rustix::process::{Pid, getpid};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::daemon::Daemon;
use super::{Host, admin_kubeconfig, state_dir};
use crate::process::{self, Run, wait_until};
use crate::workspace::{entries, file_name};

/// These variables are removed, because a proxy is unreachable from inside the lab.
const PROXY_VARIABLES: [&str; 3] = ["http_proxy", "https_proxy", "all_proxy"];

impl Host {
    /// Runs one of this machine's programs with the host's network, name, `/sys` and BPF file
    /// system. The child is the program itself, so signals reach it. It starts in our directory.
    pub fn command(self, program: impl AsRef<OsStr>) -> Command {
        // With no anchor, nsenter fails to find process 0 and runs nothing.
        let anchor = self.anchor().pid().map_or(0, |pid| pid.as_raw_pid());
        let mut command = process::command("nsenter");
        command.arg(format!("--target={anchor}")).args(["--net", "--mount", "--uts", "env", "-C"]);
        command.arg(env::current_dir().unwrap_or_else(|_| "/".into())).arg(program);
        command.env("KUBECONFIG", admin_kubeconfig());
        command.env("KUBECACHEDIR", state_dir().join("cache"));
        for name in PROXY_VARIABLES {
            command.env_remove(name).env_remove(name.to_uppercase());
        }
        command
    }

    /// Moves the calling thread, and threads that it starts later, into the host's network.
    pub fn enter(self) -> Result<()> {
        let netns =
            File::open(self.netns_path()).with_context(|| format!("the lab has no {self}"))?;
        move_into_link_name_space(netns.as_fd(), Some(LinkNameSpaceType::Network))
            .with_context(|| format!("cannot enter the network of {self}"))
    }

    /// Calls `work` in the host's network. A socket that it opens stays there, whoever uses it.
    pub fn within<T: Send>(self, work: impl FnOnce() -> T + Send) -> Result<T> {
        thread::scope(|scope| scope.spawn(|| self.enter().map(|()| work())).join())
            .unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    /// Runs `ip` commands, one on each line.
    pub fn ip(self, commands: &str) -> Result<()> {
        self.command("ip")
            .args(["-batch", "-"])
            .feed(commands)
            .map(drop)
            .with_context(|| format!("on {self}, ip {commands}"))
    }

    /// Applies an nftables script, as one transaction.
    pub fn nft(self, script: &str) -> Result<()> {
        self.command("nft").args(["-f", "-"]).feed(script).map(drop)
    }

    /// Applies `key=value` settings, passing over those that this kernel lacks.
    pub fn sysctl(self, settings: &[&str]) -> Result<()> {
        self.command("sysctl").args(["--ignore", "--write"]).args(settings).read().map(drop)
    }

    /// The idle process that keeps the host's mount and UTS namespaces alive.
    fn anchor(self) -> Daemon {
        Daemon::new(self, "anchor")
    }

    pub(super) fn is_up(self) -> bool {
        self.anchor().is_running()
    }

    pub(super) fn create(self) -> Result<()> {
        process::command("ip").args(["netns", "add", &self.netns()]).read()?;
        let anchor = self.anchor();
        let mut command = process::command("nsenter");
        command.arg(format!("--net={}", self.netns_path().display()));
        // With slave propagation, the host sees network namespaces that are added after it.
        command.args(["unshare", "--mount", "--propagation=slave", "--uts"]);
        command.args(["sh", "-c", include_str!("host.sh"), "host.sh"]);
        anchor.start(command.arg(self.to_string()).arg(self.dir()))?;
        wait_until(&format!("{self} exists"), || {
            let name = fs::read_to_string(format!("/proc/{}/comm", anchor.ensure_running()?));
            Ok(name.is_ok_and(|name| name.trim() == "sleep"))
        })
    }
}

/// The processes, other than this one, whose network is one of `namespaces`.
pub(super) fn processes_in(namespaces: &[PathBuf]) -> Vec<Pid> {
    let identity = |netns: &Path| fs::metadata(netns).ok().map(|file| (file.dev(), file.ino()));
    let ours: Vec<_> = namespaces.iter().filter_map(|netns| identity(netns)).collect();
    entries(Path::new("/proc"))
        .iter()
        .filter(|process| identity(&process.join("ns/net")).is_some_and(|id| ours.contains(&id)))
        .filter_map(|process| Pid::from_raw(file_name(process).parse().ok()?))
        .filter(|pid| *pid != getpid())
        .collect()
}
