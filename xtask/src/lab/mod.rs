//! A real Kubernetes cluster in network namespaces, with no link to the machine's own network.
//!
//! ```text
//! client ── router ── switch ─┬─ control   etcd, API server, controller-manager, scheduler, registry
//!                             └─ nodeN     containerd, kubelet, kube-proxy
//! ```
//!
//! A machine has one lab at a time, and its state is on disk, so any process can [`Lab::attach`].
//! Everything here needs root, and images that were built beforehand.
//!
//! Each row of modules imports only from itself and the rows above it:
//!
//! | Modules | Job |
//! | --- | --- |
//! | `paths`, `host`, `fabric` | Names and addresses |
//! | `daemon`, `netns`, `cgroup` | Running processes on hosts |
//! | `options` | What the user chose |
//! | `credentials`, `control_plane`, `registry`, `kube_proxy`, `release` | The cluster's parts |
//! | `bird`, `network`, `cni`, `node` | The router, the wires and the nodes |
//! | `validation`, `teardown`, and [`Lab`] here | The lab as a whole |

pub mod bird;
mod cgroup;
mod cni;
mod control_plane;
mod credentials;
mod daemon;
mod fabric;
mod host;
mod kube_proxy;
mod netns;
mod network;
mod node;
mod options;
mod paths;
mod registry;
mod release;
mod teardown;
mod validation;

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::Pid;

pub use self::fabric::{Fabric, Subnet};
pub use self::host::{API_PORT, Family, Host, on_disk};
pub use self::options::{CNI_DIR_VARIABLE, CiliumMode, Cni, MultusMode, Options, ProxyMode};
pub use self::paths::{admin_kubeconfig, state_dir};
pub use self::release::{AGENT, ALL_AT_ONCE, CONTROLLER, NAMESPACE, direct_api_server};
use crate::process::{in_parallel, is_root};
use crate::{progress, workspace};

/// The running lab. Dropping this leaves it running.
#[derive(Clone, Debug)]
pub struct Lab {
    options: Options,
}

impl Lab {
    /// Starts a lab and returns when it is ready. One that fails to start is removed.
    pub fn up(options: &Options) -> Result<Self> {
        let lab = Self { options: options.checked()? };
        Self::ensure_none_is_running()?;
        Self::down()?;
        if let Err(error) = lab.start() {
            eprintln!("{}{}", daemon::log_tails(), lab.report());
            Self::down().with_context(|| format!("cleaning up after: {error:#}"))?;
            return Err(error);
        }
        Ok(lab)
    }

    /// Finds the lab that is running.
    pub fn attach() -> Result<Self> {
        let options = Self::running_options()?;
        ensure_root()?;
        Ok(Self { options })
    }

    /// The options of the lab that is running. Reading them does not need root.
    pub fn running_options() -> Result<Options> {
        Options::of_running_lab()
    }

    /// Removes the lab, or whatever is left of one.
    pub fn down() -> Result<()> {
        ensure_root()?;
        teardown::run()
    }

    pub fn ensure_none_is_running() -> Result<()> {
        ensure!(!Host::Control.is_up(), "a lab is running: remove it with `cargo xtask lab down`");
        Ok(())
    }

    fn start(&self) -> Result<()> {
        let options = &self.options;
        progress::step("Wiring the network");
        network::build(options)?;
        progress::step("Starting the control plane");
        credentials::create(options)?;
        registry::start(options)?;
        control_plane::start()?;
        progress::step(format_args!("Starting nodes: {}", options.nodes));
        node::register(options)?;
        in_parallel(1..=options.nodes, |number| node::start(number, options))?;
        if !options.no_kube_proxy {
            self.start_kube_proxy()?;
        }
        if options.cni.is_supplied() {
            progress::step(format_args!("Installing {:?}", options.cni));
            cni::deploy(options)?;
        }
        cni::wait_until_ready(options)?;
        node::wait_until_ready(options)?;
        if !options.bare {
            progress::step("Installing Lodestone from the chart");
            self.install(&[])?;
        }
        workspace::write(&paths::options_file(), serde_json::to_vec(options)?)
    }

    fn install(&self, settings: &[&str]) -> Result<()> {
        self.helm_upgrade(settings)?;
        if self.options.fabric == Fabric::Bgp { bird::connect_nodes(&self.options) } else { Ok(()) }
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn nodes(&self) -> impl Iterator<Item = Host> + use<> {
        self.options.node_hosts()
    }

    /// Checks that this lab has `host`.
    pub fn ensure_has(&self, host: Host) -> Result<()> {
        let hosts: Vec<_> = self.options.hosts().map(|host| host.to_string()).collect();
        ensure!(
            hosts.contains(&host.to_string()),
            "the lab has no {host}, only {}",
            hosts.join(", ")
        );
        Ok(())
    }

    /// kubectl, as the cluster's admin.
    pub fn kubectl(&self) -> Command {
        control_plane::kubectl()
    }

    /// Drops every frame to and from `node` at the switch. Its link stays up.
    pub fn cut(&self, node: Host) -> Result<()> {
        self.ensure_has(node)?;
        network::cut(node)
    }

    pub fn heal(&self, node: Host) -> Result<()> {
        self.ensure_has(node)?;
        network::heal(node)
    }

    /// Kills `node` and its pods. Its programs, rules and connections go, and its disk stays.
    pub fn power_off(&self, node: Host) -> Result<()> {
        self.ensure_has(node)?;
        node::power_off(node, &self.options)
    }

    /// Starts `node` unless it is running, and does not wait for it.
    pub fn power_on(&self, node: Host) -> Result<()> {
        self.ensure_has(node)?;
        node::boot(node, &self.options)
    }

    pub fn reboot(&self, node: Host) -> Result<()> {
        self.power_off(node)?;
        self.power_on(node)
    }

    /// Runs a command, given as arguments, among the mounts that the node's container runtime sees.
    pub fn in_runtime_mounts(&self, node: Host) -> Command {
        node::in_runtime_mounts(node)
    }

    /// The process of the node's agent, which can be measured or killed.
    pub fn agent_process(&self, node: Host) -> Result<Pid> {
        let is_the_agent = |pid: &Pid| {
            let command = fs::read(format!("/proc/{pid}/cmdline"));
            command.is_ok_and(|command| command.starts_with(b"/lodestone-agent\0run"))
        };
        let found = netns::processes_in(&[node.netns_path()]).into_iter().find(is_the_agent);
        found.with_context(|| format!("no agent runs on {node}"))
    }

    /// Kills the node's agent, which the kubelet then restarts.
    pub fn kill_agent(&self, node: Host) -> Result<()> {
        daemon::kill(self.agent_process(node)?)
    }

    /// Replaces the pod of Cilium or Multus on `node`, and waits until the new one is ready. The
    /// other pod networks have no such pod, and are left as they are.
    pub fn restart_cni_agent(&self, node: Host) -> Result<()> {
        self.ensure_has(node)?;
        self.options.cni.agents().map_or(Ok(()), |agents| agents.restart(node))
    }

    /// Kills the API server, the controller-manager and the scheduler. Pods keep running.
    pub fn stop_control_plane(&self) -> Result<()> {
        control_plane::stop()
    }

    pub fn start_control_plane(&self) -> Result<()> {
        control_plane::start()
    }

    /// Stops kube-proxy and removes its rules. The `kubernetes` ClusterIP dies with them, so
    /// follow this with [`Lab::helm_upgrade`], which points the controller at the API server.
    pub fn stop_kube_proxy(&self) -> Result<()> {
        in_parallel(self.nodes(), |node| kube_proxy::stop(node, self.options.proxy_mode))
    }

    pub fn start_kube_proxy(&self) -> Result<()> {
        in_parallel(self.nodes(), |node| self.start_kube_proxy_on(node))
    }

    pub fn start_kube_proxy_on(&self, node: Host) -> Result<()> {
        kube_proxy::start(node, &self.options)
    }

    /// Kills kube-proxy on one node. Its rules stay, and keep serving.
    pub fn kill_kube_proxy_on(&self, node: Host) -> Result<()> {
        kube_proxy::kill(node)
    }

    pub fn has_kube_proxy_rules(&self) -> bool {
        self.nodes().any(|node| kube_proxy::has_rules(node, self.options.proxy_mode))
    }

    /// Applies the chart with the lab's own values and these settings (`key=value` or JSON), and
    /// waits for its pods. Settings from earlier calls do not carry over.
    pub fn helm_upgrade(&self, settings: &[&str]) -> Result<()> {
        let has_kube_proxy = self.nodes().all(kube_proxy::is_running);
        let own = self.options.set.iter().map(String::as_str);
        release::apply(own.chain(settings.iter().copied()), has_kube_proxy)
    }

    pub fn helm_uninstall(&self) -> Result<()> {
        release::uninstall()
    }

    /// Undoes cuts, stopped components and changes to the release.
    pub fn restore(&self) -> Result<()> {
        network::heal_all()?;
        self.start_control_plane()?;
        self.nodes().try_for_each(|node| self.power_on(node))?;
        if self.options.no_kube_proxy { self.stop_kube_proxy() } else { self.start_kube_proxy() }?;
        cni::wait_until_ready(&self.options)?;
        node::wait_until_ready(&self.options)?;
        if self.options.bare { Ok(()) } else { self.install(&[ALL_AT_ONCE]) }
    }

    /// The pods, events and recent logs of Lodestone and of the CNI, for working out a failure.
    pub fn report(&self) -> String {
        let of_cni = self.options.cni.agents().map(|agents| agents.report());
        of_cni.unwrap_or_default() + &release::report()
    }
}

fn ensure_root() -> Result<()> {
    ensure!(is_root(), "the lab needs root: run this through `cargo xtask`, or with sudo");
    Ok(())
}
