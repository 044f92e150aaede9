//! etcd, the API server, the controller-manager and the scheduler, all on `control`.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::daemon::Daemon;
use super::paths::credential;
use super::{API_PORT, Fabric, Family, Host, admin_kubeconfig, credentials};
use crate::process::{Run, wait_until};

pub(super) const SERVICE_CIDRS: &str = "10.96.0.0/16,fd00:10:96::/112";
/// The ClusterIP of the `kubernetes` Service.
pub(super) const API_CLUSTER_IP: &str = "10.96.0.1";

const ETCD: &str = "etcd";
const API_SERVER: &str = "kube-apiserver";
const CONTROLLER_MANAGER: &str = "kube-controller-manager";
const SCHEDULER: &str = "kube-scheduler";

pub(super) fn kubectl() -> Command {
    Host::Control.command("kubectl")
}

/// Starts whatever is not running, and waits for the API server.
pub(super) fn start() -> Result<()> {
    // etcd skips fsync: the lab does not outlive the machine, and a busy disk would stall every
    // write.
    let etcd = launch(
        ETCD,
        [path_flag("data-dir", &Host::Control.dir().join(ETCD)), "--unsafe-no-fsync".into()],
    )?;
    let api_server = launch(API_SERVER, api_server_flags())?;
    wait_until("the API server is ready", || {
        etcd.ensure_running()?;
        api_server.ensure_running()?;
        Ok(kubectl().args(["get", "--raw=/readyz", "--request-timeout=5s"]).read().is_ok())
    })?;

    let client = [
        path_flag("kubeconfig", &admin_kubeconfig()),
        "--leader-elect=false".into(),
        "--secure-port=0".into(),
        // Scenarios run side by side, and the default of 20 requests a second would queue them.
        "--kube-api-qps=200".into(),
        "--kube-api-burst=400".into(),
    ];
    let manager = [
        path_flag("service-account-private-key-file", &credential("service-accounts.key")),
        path_flag("root-ca-file", &credentials::certificate()),
        path_flag("flex-volume-plugin-dir", &Host::Control.dir().join("volume-plugins")),
    ];
    // A scenario on this fabric waits for a node to become NotReady, which takes 50 s by default.
    let grace =
        (Fabric::current() == Fabric::Split).then(|| "--node-monitor-grace-period=16s".into());
    launch(CONTROLLER_MANAGER, client.clone().into_iter().chain(manager).chain(grace))?;
    launch(SCHEDULER, client).map(drop)
}

/// Stops all but etcd, which only the API server can reach.
pub(super) fn stop() -> Result<()> {
    [SCHEDULER, CONTROLLER_MANAGER, API_SERVER]
        .into_iter()
        .try_for_each(|name| Daemon::new(Host::Control, name).stop())
}

fn api_server_flags() -> Vec<String> {
    let signing_key = credential("service-accounts.key");
    vec![
        "--etcd-servers=http://127.0.0.1:2379".into(),
        format!("--advertise-address={}", Host::Control.address(Family::V4)),
        format!("--secure-port={API_PORT}"),
        format!("--service-cluster-ip-range={SERVICE_CIDRS}"),
        "--authorization-mode=Node,RBAC".into(),
        "--enable-admission-plugins=NodeRestriction".into(),
        "--allow-privileged".into(),
        // The lab has no DNS for node names.
        "--kubelet-preferred-address-types=InternalIP".into(),
        "--service-account-issuer=https://kubernetes.default.svc".into(),
        path_flag("service-account-key-file", &signing_key),
        path_flag("service-account-signing-key-file", &signing_key),
        path_flag("token-auth-file", &credential("tokens.csv")),
        path_flag("cert-dir", &credential("")),
    ]
}

fn launch(program: &'static str, flags: impl IntoIterator<Item = String>) -> Result<Daemon> {
    let daemon = Daemon::new(Host::Control, program);
    daemon.start(Host::Control.command(program).args(flags))?;
    Ok(daemon)
}

fn path_flag(name: &str, path: &Path) -> String {
    format!("--{name}={}", path.display())
}
