//! A background process that a test starts.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// A child process, which is killed on drop.
pub struct Daemon(Child);

impl Daemon {
    pub fn start(command: &mut Command, log: impl AsRef<Path>) -> io::Result<Self> {
        let log = File::create(log)?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn().map(Self)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // Killing and waiting fail only if the process has already exited.
        let _ = (self.0.kill(), self.0.wait());
    }
}
