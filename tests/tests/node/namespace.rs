//! Network namespaces with no name, which go when the test does.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::thread;

use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};
use xtask::process::{Run, command};

pub struct Namespace(File);

impl Namespace {
    pub fn new() -> Self {
        let create = || {
            // SAFETY: the file descriptor table stays shared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("node tests need root");
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        let namespace = Self(thread::spawn(create).join().unwrap());
        // Even with DAD off, an address that is added without `nodad` cannot be bound for a moment.
        namespace.set(&[("ipv6/conf/default/accept_dad", "0"), ("ipv6/conf/all/accept_dad", "0")]);
        namespace.ip("link set lo up");
        namespace
    }

    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Calls `work` in the namespace. A socket that it opens stays there.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || move_into_link_name_space(self.0.as_fd(), None).map(|()| work()).unwrap();
        thread::scope(|scope| scope.spawn(enter).join()).unwrap()
    }

    pub fn command(&self, program: &str) -> Command {
        let mut nsenter = command("nsenter");
        nsenter.arg(format!("--net={}", self.path())).arg(program);
        nsenter
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let (program, arguments) = line.split_once(' ').unwrap();
        self.command(program).args(arguments.split_whitespace()).read().unwrap()
    }

    /// Runs `ip` commands, one on each line.
    #[track_caller]
    pub fn ip(&self, commands: &str) -> String {
        self.command("ip").args(["-batch", "-"]).feed(commands).unwrap()
    }

    /// Writes settings under `/proc/sys/net`.
    pub fn set(&self, settings: &[(&str, &str)]) {
        for (name, value) in settings {
            self.within(|| std::fs::write(format!("/proc/sys/net/{name}"), value)).unwrap();
        }
    }
}
