//! Real Cilium, installed by its own chart.

mod images;

use std::path::PathBuf;

use anyhow::Result;

use super::agents::{Agents, NAMESPACE};
use super::supplied;
use crate::lab::{API_PORT, CiliumMode, Family, Host, Options, cgroup};
use crate::process::{Run, wait_until};

pub(super) const AGENTS: Agents = Agents { daemon_set: "cilium", selector: "k8s-app=cilium" };

/// The chart's default pools. Cilium takes no notice of the Nodes' `podCIDRs`.
pub(super) const POOLS: [&str; 2] = ["10.0.0.0/8", "fd00::/104"];

/// Where the lab departs from the chart's defaults. `--cni-set` can change these.
const FOR_THE_LAB: &[&str] = &[
    "ipv6.enabled=true",
    "envoy.enabled=false",
    "hubble.enabled=false",
    "operator.replicas=1",
    // By default each node sizes its maps as if it had all of the machine's memory.
    "bpf.ctTcpMax=32768,bpf.ctAnyMax=16384,bpf.natMax=32768,bpf.neighMax=32768",
    "resources.limits.memory=1Gi,operator.resources.limits.memory=512Mi",
    // Without a CPU request, Cilium starves on a busy machine, and new pods wait for its compiler.
    "resources.requests.cpu=250m",
];

/// The settings that keep Cilium from changing the machine. `--cni-set` cannot override them.
const CONFINEMENT: &[&str] = &[
    // The init container for cgroups would mount the machine's root cgroup.
    "cgroup.autoMount.enabled=false",
    // The init container for sysctls would write to the machine's /etc/sysctl.d.
    "sysctlfix.enabled=false",
    // These are the chart's capabilities without SYS_MODULE, and without SYS_RESOURCE, which root
    // may lack.
    "securityContext.privileged=false",
    "securityContext.capabilities.ciliumAgent=\
     {CHOWN,KILL,NET_ADMIN,NET_RAW,IPC_LOCK,SYS_ADMIN,DAC_OVERRIDE,FOWNER,SETGID,SETUID,SYSLOG}",
    "securityContext.capabilities.cleanCiliumState={NET_ADMIN,SYS_ADMIN}",
];

impl CiliumMode {
    fn settings(self) -> Vec<String> {
        let [v4, v6] = POOLS;
        match self {
            Self::Default => Vec::new(),
            Self::Ebpf => vec!["kubeProxyReplacement=true,bpf.masquerade=true".into()],
            Self::Native => vec![
                "routingMode=native,autoDirectNodeRoutes=true".into(),
                format!("ipv4NativeRoutingCIDR={v4},ipv6NativeRoutingCIDR={v6}"),
            ],
        }
    }
}

pub fn files(options: &Options) -> Result<PathBuf> {
    let mut needed = Vec::from_iter(images::programs());
    needed.extend(["bpf/bpf_lxc.c", "chart/Chart.yaml"]);
    supplied::find(options.cni_dir.as_deref(), "cilium", &needed)
}

pub(super) fn install(options: &Options) -> Result<()> {
    let dir = files(options)?;
    let mut settings = Vec::from_iter(FOR_THE_LAB.iter().map(|setting| setting.to_string()));
    settings.extend(options.cilium_mode.settings());
    if options.no_kube_proxy {
        let host = Host::Control.address(Family::V4);
        settings.push(format!("k8sServiceHost={host},k8sServicePort={API_PORT}"));
    }
    for (key, image) in
        [("image", images::agent(&dir)?), ("operator.image", images::operator(&dir)?)]
    {
        settings.push(format!("{key}.override={image},{key}.pullPolicy=IfNotPresent"));
    }
    // Of two settings for one key, Helm takes the later.
    settings.extend_from_slice(&options.cni_set);
    settings.extend(CONFINEMENT.iter().map(|setting| setting.to_string()));
    settings.push(format!("cgroup.hostRoot={}", cgroup::ON_NODE));

    let mut helm = Host::Control.command("helm");
    helm.args(["install", "cilium", NAMESPACE]).arg(dir.join("chart"));
    helm.args(settings.iter().map(|setting| format!("--set={setting}"))).read().map(drop)
}

/// Waits until Cilium can start pods. It asks each agent directly, because the API shows a pod as
/// ready for a while after its node's reboot.
pub(super) fn wait_until_ready(options: &Options) -> Result<()> {
    let is_healthy = |node: Host| {
        let health = ["--fail", "--max-time", "5", "http://127.0.0.1:9879/healthz"];
        node.command("curl").args(health).read().is_ok()
    };
    wait_until("Cilium's agents are healthy", || Ok(options.node_hosts().all(is_healthy)))?;
    AGENTS.wait_for_rollout()?;
    // An agent is healthy before it has compiled its program for pods, which takes a minute on a
    // busy machine. Its endpoint for health checks is the first to get it, unless that is off.
    if options.cni_set.iter().any(|setting| setting.to_lowercase().contains("healthchecking")) {
        return Ok(());
    }
    let has_an_endpoint = |node: Host| {
        let pinned = ["/sys/fs/bpf/cilium/endpoints", "-name", "cil_from_container"];
        node.command("find").args(pinned).read().is_ok_and(|found| !found.is_empty())
    };
    wait_until("Cilium can start pods", || Ok(options.node_hosts().all(has_an_endpoint)))
}

/// Drops what Cilium has left in the kernel of a node that is off.
pub fn power_off(node: Host) -> Result<()> {
    node.command("bash").feed(include_str!("power_off.sh")).map(drop)
}
