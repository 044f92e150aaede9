//! A node's containerd and kubelet.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};

use super::cni::{self, cilium, ebpf};
use super::control_plane::kubectl;
use super::daemon::Daemon;
use super::{Cni, Family, Host, Options, cgroup, on_disk, paths, registry};
use crate::image::{Image, REGISTRY};
use crate::process::{Run, command, wait_until};
use crate::workspace;

/// The directories that are on a node's own disk.
const ON_DISK: [&str; 6] =
    ["/etc/cni", "/etc/nri", "/opt/cni", "/opt/nri", "/var/lib/cni", "/var/lib/lodestone"];

/// Directories that each node covers with its own, or that containerd makes for a CNI's pod to
/// mount. The machine sees them empty.
pub(super) fn mount_points() -> impl Iterator<Item = &'static str> {
    ON_DISK.into_iter().chain(["/var/lib/kubelet", "/lib/modules"])
}

/// Creates the Node objects ahead of their kubelets, so that each has the pod range of its number.
pub(super) fn register(options: &Options) -> Result<()> {
    let nodes = (1..=options.nodes).map(|number| {
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": Host::Node(number).to_string()},
            "spec": {"podCIDRs": Family::BOTH.map(|family| cni::reference::pod_cidr(number, family))},
        })
    });
    let nodes: String = nodes.map(|node| node.to_string()).collect();
    kubectl().args(["create", "--validate=false", "--filename=-"]).feed(&nodes).map(drop)
}

pub(super) fn start(number: u8, options: &Options) -> Result<()> {
    let host = Host::Node(number);
    let dir = host.dir();
    cni::install(number, options)?;
    workspace::write(&dir.join("containerd.toml"), containerd_config(&dir))?;
    workspace::write(&dir.join("kubelet.json"), kubelet_config(&dir).to_string())?;
    // containerd 1.6 ignores a file that has no `host` table.
    let mirror = format!("server = \"http://{0}\"\n[host.\"http://{0}\"]\n", registry::address());
    workspace::write(&dir.join("registries").join(REGISTRY).join("hosts.toml"), mirror)?;
    install_plugins(&on_disk(host, "/opt/cni/bin"), options.cni)?;
    boot(host, options)
}

fn install_plugins(bin_dir: &Path, cni: Cni) -> Result<()> {
    fs::create_dir_all(bin_dir)?;
    for plugin in fs::read_dir(workspace::tools().join("cluster/lib/cni"))? {
        let plugin = plugin?;
        let installed = bin_dir.join(plugin.file_name());
        if cni == Cni::Multus {
            // Multus looks for plugins from inside its container, where a symlink would dangle.
            fs::copy(plugin.path(), installed)?;
        } else {
            symlink(plugin.path(), installed)?;
        }
    }
    Ok(())
}

/// Starts containerd and the kubelet, unless they are running.
pub(super) fn boot(host: Host, options: &Options) -> Result<()> {
    if options.cni == Cni::Ebpf {
        ebpf::boot(host, options)?;
    }
    let mut init = host.command("unshare");
    init.args(["--pid", "--fork", "--kill-child", "--mount-proc"]);
    init.args(["bash", "-c", include_str!("node.sh"), "node.sh"]).arg(host.dir());
    init.arg(Family::BOTH.map(|family| host.address(family).to_string()).join(","));
    init.arg(paths::kubeconfig(&host.to_string()));
    let cgroup = (options.cni == Cni::Cilium).then(|| cgroup::of(host));
    init.arg(cgroup.unwrap_or_default()).args(ON_DISK);
    init_process(host).start(&mut init)
}

/// Ends every process of the node, and drops what they had left in its kernel.
pub(super) fn power_off(host: Host, options: &Options) -> Result<()> {
    init_process(host).stop()?;
    host.command("rm").args(["-rf", "/sys/fs/bpf/lodestone"]).read()?;
    cgroup::remove_of_containers(&[host.dir()])?;
    if options.cni == Cni::Cilium {
        cgroup::remove(&cgroup::of(host))?;
        cilium::power_off(host)?;
    }
    if options.cni == Cni::Ebpf {
        ebpf::power_off(host)?;
    }
    workspace::remove_dir(&host.dir().join("containerd-state"))?;
    // Adding the table first keeps the deletion from failing if there is no such table.
    host.nft("add table inet lodestone\ndelete table inet lodestone")?;
    host.command("conntrack").arg("--flush").read().map(drop)
}

pub(super) fn in_runtime_mounts(host: Host) -> Command {
    let init = init_process(host).pid().map_or(0, |pid| pid.as_raw_pid());
    let mut nsenter = command("nsenter");
    nsenter.arg(format!("--target={init}")).arg("--mount");
    nsenter
}

fn init_process(host: Host) -> Daemon {
    Daemon::new(host, "init")
}

/// Waits until pods can be created and every node takes them.
pub(super) fn wait_until_ready(options: &Options) -> Result<()> {
    wait_until("the nodes are ready", || {
        options.node_hosts().try_for_each(|host| init_process(host).ensure_running().map(drop))?;
        let nodes: Value =
            serde_json::from_str(&kubectl().args(["get", "nodes", "-ojson"]).read()?)?;
        Ok(items(&nodes["items"]).all(is_ready))
    })?;
    wait_until("pods can be created", || {
        Ok(kubectl()
            .args(["get", "serviceaccount/default", "configmap/kube-root-ca.crt"])
            .read()
            .is_ok())
    })
}

fn is_ready(node: &Value) -> bool {
    let ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
    let unready = |taint: &Value| {
        taint["key"] == "node.kubernetes.io/not-ready"
            || taint["key"] == "node.kubernetes.io/unreachable"
            || taint["key"] == "node.cilium.io/agent-not-ready"
    };
    items(&node["status"]["conditions"]).any(ready) && !items(&node["spec"]["taints"]).any(unready)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn containerd_config(dir: &Path) -> String {
    let dir = dir.display();
    let sandbox = Image::Pause.reference();
    format!(
        r#"version = 2
root = "{dir}/containerd"
state = "{dir}/containerd-state"
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{sandbox}"
# Root in a container may lack the right to lower an OOM score.
restrict_oom_score_adj = true
# Loading containerd's AppArmor profile would change the whole machine.
disable_apparmor = true
cni = {{ bin_dir = "/opt/cni/bin", conf_dir = "/etc/cni/net.d" }}
registry = {{ config_path = "{dir}/registries" }}
"#
    )
}

/// The kubelet's configuration, which differs from the defaults only because nodes share a machine.
fn kubelet_config(dir: &Path) -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        // The machine's cgroups, swap and disk are not this node's to manage.
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"imagefs.available": "0%", "nodefs.available": "0%"},
        "localStorageCapacityIsolation": false,
        "podLogsDir": dir.join("pods"),
        "volumePluginDir": dir.join("volume-plugins"),
        // The lab has no DNS and no iptables, and its registry needs no rate limit.
        "resolvConf": "",
        "makeIPTablesUtilChains": false,
        "registryPullQPS": 0,
        // The Lease is renewed four times in this period, which must fit the split fabric's grace.
        "nodeLeaseDurationSeconds": 16,
        // The API server has no client certificate for `logs` and `exec`.
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
    })
}
