//! Running other programs, and waiting for their effects.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::workspace;

/// How long any wait may last. It is generous, because the machine may be busy.
pub const PATIENCE: Duration = Duration::from_secs(180);

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// A command that finds our pinned tools first.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", workspace::search_path());
    // Kubernetes is written in Go, and by default spends much of its time on collecting garbage.
    command.env("GOGC", "400");
    command
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A command that runs as root, through sudo if it must.
pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if is_root() {
        return command(program);
    }
    // sudo replaces PATH with its own.
    let mut path = OsString::from("PATH=");
    path.push(workspace::search_path());
    let mut sudo = command("sudo");
    sudo.arg("env").arg(path).arg(program);
    sudo
}

/// Turns Ctrl-C and its like into an error from the next command, so that destructors clean up.
pub fn unwind_on_interrupt() -> Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&INTERRUPTED))?;
    }
    Ok(())
}

fn ensure_not_interrupted() -> Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

/// Ways to run a command to its end. Each treats a failing exit status as an error.
pub trait Run {
    /// Lets the command write to our own output.
    fn run(&mut self) -> Result<()>;

    /// Gives the command `input` and returns its output. An error carries what it printed.
    fn feed(&mut self, input: &str) -> Result<String>;

    /// Returns the command's output. An error carries what it printed.
    fn read(&mut self) -> Result<String> {
        self.feed("")
    }
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        ensure_not_interrupted()?;
        let status = self.status().with_context(|| format!("cannot run `{}`", describe(self)))?;
        ensure!(status.success(), "`{}` failed ({status})", describe(self));
        Ok(())
    }

    fn feed(&mut self, input: &str) -> Result<String> {
        ensure_not_interrupted()?;
        self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.spawn().with_context(|| format!("cannot run `{}`", describe(self)))?;
        let mut stdin = child.stdin.take().expect("stdin is piped");
        let output = thread::scope(|scope| {
            // A command that stops reading early explains itself by its exit status.
            scope.spawn(move || stdin.write_all(input.as_bytes()));
            child.wait_with_output()
        })?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "`{}` failed ({}): {}",
            describe(self),
            output.status,
            [stdout.trim(), stderr.trim()].join("\n").trim()
        );
        Ok(stdout.into_owned())
    }
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

/// Polls until `holds` says yes. An error from it ends the wait at once.
pub fn wait_until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = Duration::from_millis(5);
    while !holds()? {
        ensure_not_interrupted()?;
        ensure!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(300));
    }
    Ok(())
}

/// Does `work` for every item at once, and returns the first error.
pub fn in_parallel<T: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> =
            items.into_iter().map(|item| scope.spawn(move || work(item))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| anyhow!("panicked"))?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_larger_than_a_pipe_comes_back() {
        let input = "x".repeat(1 << 20);
        assert_eq!(command("cat").feed(&input).unwrap(), input);
    }

    #[test]
    fn a_failure_names_the_command_and_what_it_printed() {
        let error = command("sh").args(["-c", "echo $((6 * 7)) >&2; exit 3"]).read().unwrap_err();
        assert_eq!(
            error.to_string(),
            "`sh -c echo $((6 * 7)) >&2; exit 3` failed (exit status: 3): 42"
        );
    }
}
