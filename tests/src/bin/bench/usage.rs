//! What the machine and its processes use, from `/proc`.

use std::fmt::Display;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// The unit of `/proc/stat` on every architecture that we run on.
const TICK: Duration = Duration::from_millis(10);

/// Measures how long all CPUs together have been busy. It subtracts idle time, which the kernel
/// measures exactly, whereas it only samples busy time.
pub struct Clock(Instant, Duration);

impl Clock {
    pub fn start() -> Result<Self> {
        Ok(Self(Instant::now(), idle()?.0))
    }

    pub fn busy(&self) -> Result<Duration> {
        let (idle, cpus) = idle()?;
        Ok((self.0.elapsed() * cpus).saturating_sub(idle - self.1))
    }
}

/// Returns the total idle time and the number of CPUs.
fn idle() -> Result<(Duration, u32)> {
    let statistics = fs::read_to_string("/proc/stat")?;
    let idle_and_waiting = statistics.split_whitespace().skip(4).take(2);
    let ticks = idle_and_waiting.map(str::parse::<u64>).sum::<Result<u64, _>>()?;
    let cpus = statistics.lines().filter(|line| line.starts_with("cpu")).count() - 1;
    Ok((TICK.mul_f64(ticks as f64), cpus as u32))
}

/// Returns the CPU time of the thread with this directory in `/proc`.
pub fn on_cpu(thread: impl Display) -> Result<Duration> {
    let statistics = fs::read_to_string(format!("{thread}/schedstat"))?;
    Ok(Duration::from_nanos(statistics.split(' ').next().unwrap_or_default().parse()?))
}

/// Returns a field of a process's status, such as `VmRSS`, in MB.
pub fn megabytes(process: impl Display, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))
        .with_context(|| format!("process {process} has ended"))?;
    Ok(number(&status, field).with_context(|| format!("no {field}"))? * 1024.0 / 1e6)
}

/// Parses the number in a line such as `name: 12 kB`.
pub fn number(text: &str, name: &str) -> Option<f64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}

/// The process of a lab's only controller.
pub fn controller() -> Result<i32> {
    let found = fs::read_dir("/proc")?.flatten().find(|process| {
        let command = fs::read(process.path().join("cmdline"));
        command.is_ok_and(|command| command.starts_with(b"/lodestone-controller\0"))
    });
    Ok(found.context("no controller runs")?.file_name().to_string_lossy().parse()?)
}
