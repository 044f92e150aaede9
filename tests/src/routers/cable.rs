//! The node's and the router's network namespaces, joined by a veth pair. They have no names, so
//! they go with their last process.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, anyhow};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use xtask::process::{Run, command};

/// A tmpfs that only the test's thread and its child processes see.
pub const RUN: &str = "/run";
pub(super) const PINS: &str = "/sys/fs/bpf";
pub(super) const LINK: u32 = 10;

const SETTINGS: [&str; 3] =
    ["--write", "net.ipv6.conf.default.accept_dad=0", "net.ipv6.conf.all.forwarding=1"];

pub struct Cable {
    router: File,
    pub(super) is_numbered: bool,
}

impl Cable {
    /// Moves the calling thread to the node's end. Unless `is_numbered`, the ends have only
    /// link-local addresses.
    pub fn new(is_numbered: bool) -> Result<Self> {
        let enter_new_network = |flags| {
            // SAFETY: the file descriptor table stays shared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET | flags) }.context("this needs root")?;
            command("sysctl").args(SETTINGS).read()?;
            anyhow::Ok(File::open("/proc/thread-self/ns/net")?)
        };
        let router = enter_new_network(UnshareFlags::NEWNS)?;
        enter_new_network(UnshareFlags::empty())?;
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        for (kind, path) in [("bpf", PINS), ("tmpfs", RUN)] {
            mount(kind, path, kind, MountFlags::empty(), None)?;
        }
        let cable = Self { router, is_numbered };
        command("ip").args(["-batch", "-"]).feed(&format!(
            "link add eth0 index {LINK} address 02:00:00:00:00:11 type veth \
             peer wire address 02:00:00:00:00:01 netns {}",
            cable.router_path()
        ))?;
        cable.configure(command, "eth0", 11)?;
        cable.configure(|program| cable.on_router(program), "wire", 1)?;
        Ok(cable)
    }

    fn configure(&self, on: impl Fn(&'static str) -> Command, link: &str, host: u8) -> Result<()> {
        // As on the lab's switch, checksums must be complete, and a veth needs GRO to receive
        // frames from XDP.
        on("ethtool").args(["--features", link, "tx", "off", "gro", "on"]).read()?;
        let mut commands = format!("link set lo up\nlink set {link} up\n");
        if self.is_numbered {
            commands += &format!("address add 192.0.2.{host}/24 dev {link}\n");
            commands += &format!("address add 2001:db8::{host}/64 dev {link} nodad\n");
        }
        on("ip").args(["-batch", "-"]).feed(&commands).map(drop)
    }

    pub fn on_router(&self, program: &str) -> Command {
        let mut nsenter = command("nsenter");
        nsenter.arg(format!("--net={}", self.router_path())).arg(program);
        nsenter
    }

    /// Calls `work` in the router's namespace. A socket that it opens stays there.
    pub fn within_router<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let enter_and_work = || {
            move_into_link_name_space(self.router.as_fd(), Some(LinkNameSpaceType::Network))?;
            work()
        };
        thread::scope(|scope| scope.spawn(enter_and_work).join())
            .map_err(|_| anyhow!("panicked"))?
    }

    fn router_path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.router.as_raw_fd())
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        let files = fs::read_dir(RUN).into_iter().flatten().flatten().map(|file| file.path());
        for log in
            files.filter(|file| thread::panicking() && file.extension() == Some("log".as_ref()))
        {
            eprintln!("--- {}\n{}", log.display(), fs::read_to_string(&log).unwrap_or_default());
        }
    }
}
