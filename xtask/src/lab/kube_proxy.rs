//! kube-proxy, on each node.

use anyhow::{Result, ensure};

use super::control_plane::API_CLUSTER_IP;
use super::daemon::Daemon;
use super::{Host, Options, ProxyMode, paths};
use crate::process::{Run, wait_until};

const NAME: &str = "kube-proxy";

pub(super) fn is_running(node: Host) -> bool {
    Daemon::new(node, NAME).is_running()
}

/// Returns once pods on the node can reach the API server by its ClusterIP.
pub(super) fn start(node: Host, options: &Options) -> Result<()> {
    let mode = options.proxy_mode;
    let daemon = Daemon::new(node, NAME);
    let mut command = node.command(NAME);
    command.arg(format!("--proxy-mode={mode:?}").to_lowercase());
    command.args(["--cluster-cidr", &options.cni.cluster_cidrs().join(",")]);
    // The defaults of these flags would change the whole machine, or need rights that root may
    // lack.
    command.args(["--conntrack-max-per-core=0", "--oom-score-adj=0"]);
    daemon.start(command.arg("--kubeconfig").arg(paths::kubeconfig(NAME)))?;

    wait_until(&format!("kube-proxy has written its rules on {node}"), || {
        daemon.ensure_running().map(|_| has_rules(node, mode))
    })
}

pub(super) fn has_rules(node: Host, mode: ProxyMode) -> bool {
    let (rules, after) = match mode {
        ProxyMode::Nftables => {
            (node.command("nft").args(["list", "map", "ip", NAME, "service-ips"]).read(), ' ')
        }
        ProxyMode::Iptables => (node.command("iptables-save").read(), '/'),
    };
    rules.is_ok_and(|rules| rules.contains(&format!("{API_CLUSTER_IP}{after}")))
}

pub(super) fn kill(node: Host) -> Result<()> {
    Daemon::new(node, NAME).stop()
}

pub(super) fn stop(node: Host, mode: ProxyMode) -> Result<()> {
    ensure!(mode == ProxyMode::Nftables, "kube-proxy's iptables rules share tables with the CNI's");
    kill(node)?;
    // Adding the table first keeps the deletion from failing if the table is already gone.
    let remove = |family| format!("add table {family} {NAME}\ndelete table {family} {NAME}\n");
    node.nft(&["ip", "ip6"].map(remove).concat())
}
