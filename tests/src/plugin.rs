//! `kubectl publicip`, run as a user would.

use std::io::Write;
use std::process::Stdio;

use serde_json::Value;
use xtask::process::PATIENCE;

use crate::{Host, Namespace, unblock};

#[derive(Debug)]
pub struct PluginOutput {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl PluginOutput {
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.status, Some(0), "{}\n{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Asserts that the command failed, and returns the last line of its error.
    #[track_caller]
    pub fn failure(self) -> String {
        assert_eq!(self.status, Some(1), "{}\n{}", self.stdout, self.stderr);
        self.stderr.lines().last().unwrap_or_default().into()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

impl Namespace {
    /// Runs the plugin as this user, with the arguments in `line` split at spaces.
    pub async fn publicip(&self, line: &str) -> PluginOutput {
        self.publicip_on(Host::Control, line, "").await
    }

    pub async fn publicip_on(&self, host: Host, line: &str, input: &str) -> PluginOutput {
        let (mut kubectl, input) = (host.command("kubectl"), input.to_owned());
        kubectl.args([
            "publicip",
            "--namespace",
            self.name(),
            "--timeout",
            &PATIENCE.as_secs().to_string(),
        ]);
        kubectl
            .args(self.token.iter().map(|token| format!("--token={token}")))
            .args(line.split(' '));
        kubectl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let run = move || {
            let mut child = kubectl.spawn()?;
            // A command that reads no input may already have exited, so the write may fail.
            child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
            child.wait_with_output()
        };
        let output = unblock(run).await.expect("kubectl runs");
        let [stdout, stderr] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        PluginOutput { status: output.status.code(), stdout, stderr }
    }
}
