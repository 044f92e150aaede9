//! The pods that a real CNI runs on every node.

use anyhow::Result;

use crate::lab::Host;
use crate::lab::control_plane::kubectl;
use crate::process::{PATIENCE, Run, wait_until};

/// The flag for the namespace in which both Cilium and Multus are installed.
pub(super) const NAMESPACE: &str = "--namespace=kube-system";

pub struct Agents {
    pub daemon_set: &'static str,
    pub selector: &'static str,
}

impl Agents {
    pub fn wait_for_rollout(&self) -> Result<()> {
        let timeout = format!("--timeout={}s", PATIENCE.as_secs());
        let status = ["rollout", "status", NAMESPACE, "daemonset", self.daemon_set, &timeout];
        kubectl().args(status).read().map(drop)
    }

    /// Replaces the pod, as an upgrade does. A killed container would wait out a growing back-off.
    pub fn restart(&self, node: Host) -> Result<()> {
        let on_node = |verb: &str| {
            let mut command = kubectl();
            command.args([verb, "pods", NAMESPACE, "--selector", self.selector]);
            command.arg(format!("--field-selector=spec.nodeName={node}"));
            command
        };
        on_node("delete").read()?;
        wait_until(&format!("{} is ready on {node}", self.daemon_set), || {
            let ready = "-ojsonpath={.items[*].status.containerStatuses[*].ready}";
            Ok(on_node("get").arg(ready).read()? == "true")
        })
    }

    /// Lists the pods and their recent logs, leaving out any part that cannot be read.
    pub fn report(&self) -> String {
        let ask = |args: &[&str]| {
            let mut command = kubectl();
            command.args([NAMESPACE, "--request-timeout=10s"]).args(args).read().unwrap_or_default()
        };
        let logs = ["logs", "--selector", self.selector, "--prefix", "--tail=10"];
        format!(
            "--- The CNI's pods, warnings and logs\n{}{}{}",
            ask(&["get", "pods", "--output=wide"]),
            ask(&["events", "--types=Warning"]),
            ask(&logs)
        )
    }
}
