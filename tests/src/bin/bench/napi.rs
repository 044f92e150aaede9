//! The kernel threads that take a link's packets. Their CPU time is the cost of those packets.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lodestone_tests::Host;
use rustix::thread::{CpuSet, sched_getaffinity};
use xtask::process::{Run, command};

use crate::usage;

/// The generator and every thread share this core, so that no wake-up crosses cores.
pub fn core() -> Result<usize> {
    let allowed = sched_getaffinity(None)?;
    (0..CpuSet::MAX_CPU).rfind(|core| allowed.is_set(*core)).context("no core")
}

pub struct Threads {
    host: Host,
    link: String,
    ids: Vec<u32>,
}

impl Threads {
    /// Gives the link NAPI threads at idle priority. They then run only while the generator sleeps,
    /// and so handle whole bursts.
    pub fn start(host: Host, link: &str) -> Result<Self> {
        host.command("ethtool").args(["--features", link, "gro", "on"]).read()?;
        let before = threads_of(link)?;
        let mut threads = Self { host, link: link.into(), ids: Vec::new() };
        threads.set_threaded(true)?;
        threads.ids.extend(threads_of(link)?.difference(&before));
        ensure!(!threads.ids.is_empty(), "{link} of {host} got no NAPI thread that we can see");
        for id in threads.ids.iter().map(u32::to_string) {
            command("taskset").args(["--cpu-list", "--pid", &core()?.to_string(), &id]).read()?;
            command("chrt").args(["--idle", "--pid", "0", &id]).read()?;
        }
        Ok(threads)
    }

    pub fn nanoseconds(&self) -> Result<u64> {
        let on_cpu = |id| usage::on_cpu(format_args!("/proc/{id}"));
        Ok(self.ids.iter().map(on_cpu).sum::<Result<Duration>>()?.as_nanos() as u64)
    }

    fn set_threaded(&self, on: bool) -> Result<()> {
        let setting = format!("/sys/class/net/{}/threaded", self.link);
        self.host.command("tee").arg(setting).feed(&u8::from(on).to_string()).map(drop)
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        if let Err(error) = self.set_threaded(false) {
            eprintln!("warning: {error:#}");
        }
    }
}

fn threads_of(link: &str) -> Result<BTreeSet<u32>> {
    let ids = fs::read_dir("/proc")?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let prefix = format!("napi/{link}-");
    let is_one = |id: &u32| {
        fs::read_to_string(format!("/proc/{id}/comm")).is_ok_and(|name| name.starts_with(&prefix))
    };
    Ok(ids.filter(is_one).collect())
}
