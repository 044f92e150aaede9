//! Processes that outlive the command that started them. Each has a log and a PID file.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};

use super::{Host, state_dir};
use crate::process::wait_until;
use crate::workspace::{self, entries};

const TAIL_LINES: usize = 6;

pub(super) struct Daemon {
    host: Host,
    name: &'static str,
}

impl Daemon {
    pub fn new(host: Host, name: &'static str) -> Self {
        Self { host, name }
    }

    fn file(&self, extension: &str) -> PathBuf {
        self.host.dir().join(self.name).with_extension(extension)
    }

    /// Starts `command`, unless the daemon is running.
    pub fn start(&self, command: &mut Command) -> Result<()> {
        if self.is_running() {
            return Ok(());
        }
        fs::create_dir_all(self.host.dir())?;
        let log = File::options().create(true).append(true).open(self.file("log"))?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        // In a process group of its own, the daemon does not get the terminal's Ctrl-C.
        let mut child = command
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot start {}", self.name))?;
        let pid = Pid::from_child(&child);
        let started = start_time(pid).unwrap_or_default();
        thread::spawn(move || child.wait());
        workspace::write(&self.file("pid"), format!("{pid} {started}"))
    }

    /// The daemon's PID while it runs. Its start time tells it from a later process with that PID.
    pub fn pid(&self) -> Option<Pid> {
        let record = fs::read_to_string(self.file("pid")).ok()?;
        let (pid, started) = record.split_once(' ')?;
        let pid = Pid::from_raw(pid.parse().ok()?)?;
        (start_time(pid)? == started).then_some(pid)
    }

    pub fn is_running(&self) -> bool {
        self.pid().is_some()
    }

    pub fn ensure_running(&self) -> Result<Pid> {
        let Self { host, name } = self;
        self.pid()
            .with_context(|| format!("{name} stopped on {host}:\n{}", tail(&self.file("log"))))
    }

    pub fn stop(&self) -> Result<()> {
        self.pid().map_or(Ok(()), kill)?;
        wait_until(&format!("{} has stopped", self.name), || Ok(!self.is_running()))
    }
}

pub(super) fn kill(pid: Pid) -> Result<()> {
    match kill_process(pid, Signal::KILL) {
        Ok(()) | Err(Errno::SRCH) => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot end process {pid}")),
    }
}

fn start_time(pid: Pid) -> Option<String> {
    parse_start_time(&fs::read_to_string(format!("/proc/{pid}/stat")).ok()?).map(str::to_owned)
}

/// Field 22 of `/proc/PID/stat`, unless the process has exited.
fn parse_start_time(stat: &str) -> Option<&str> {
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields.next().filter(|state| *state != "Z")?;
    fields.nth(18)
}

/// The last lines of every log on every host.
pub(super) fn log_tails() -> String {
    let mut logs: Vec<_> = entries(state_dir()).iter().flat_map(|host| entries(host)).collect();
    logs.retain(|file| file.extension().is_some_and(|extension| extension == "log"));
    logs.sort();
    let tails = logs.iter().map(|log| (log, tail(log))).filter(|(_, tail)| !tail.is_empty());
    tails.map(|(log, tail)| format!("--- {}\n{tail}\n", log.display())).collect()
}

fn tail(log: &Path) -> String {
    let bytes = fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stat(state: &str) -> String {
        format!("7 (a) b) {state} 1 7 7 0 -1 4194304 90 0 0 0 0 0 0 0 20 0 1 0 31415 5566464 220")
    }

    #[test]
    fn the_start_time_is_found_whatever_the_process_is_called() {
        assert_eq!(parse_start_time(&stat("S")), Some("31415"));
    }

    #[test]
    fn a_zombie_is_not_running() {
        assert_eq!(parse_start_time(&stat("Z")), None);
    }
}
