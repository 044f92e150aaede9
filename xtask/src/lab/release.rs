//! Lodestone in the lab, installed by its chart as a user would install it.

use anyhow::Result;

use super::control_plane::kubectl;
use super::{API_PORT, Fabric, Family, Host, admin_kubeconfig};
use crate::process::{PATIENCE, Run, in_parallel};
use crate::workspace;

pub const NAMESPACE: &str = "lodestone-system";
pub const CONTROLLER: &str = "deployment/lodestone-controller";
pub const AGENT: &str = "daemonset/lodestone-agent";

/// A setting that replaces all agents at once, to save time where the upgrade is not under test.
pub const ALL_AT_ONCE: &str = "agent.maxUnavailable=100%";

const DEFAULT_CLASS: &str = "addresses={203.0.113.128/25,2001:db8:113::1:0/112}";

/// The setting with which the controller needs no ClusterIP.
pub fn direct_api_server() -> String {
    format!("apiServer.host={},apiServer.port={API_PORT}", Host::Control.address(Family::V4))
}

pub(super) fn apply<'a>(
    settings: impl Iterator<Item = &'a str>,
    has_kube_proxy: bool,
) -> Result<()> {
    let mut helm = Host::Control.command("helm");
    helm.args(["upgrade", "--install", "lodestone"]).arg(workspace::chart());
    helm.args(["--namespace", NAMESPACE, "--create-namespace", "--reset-values"]);
    // The API server validates the objects anyway, and this spares Helm from parsing its schemas.
    helm.arg("--disable-openapi-validation");
    // Takes back the fields that a scenario changed behind Helm's back, such as a replica count.
    helm.args(["--force-conflicts", "--set", DEFAULT_CLASS]);
    helm.args((Fabric::current() == Fabric::Bgp).then_some("--set=bgp=true"));
    if !has_kube_proxy {
        helm.arg(format!("--set={}", direct_api_server()));
    }
    let flag = |setting: &str| if setting.starts_with('{') { "--set-json" } else { "--set" };
    helm.args(settings.map(|setting| format!("{}={setting}", flag(setting)))).read()?;

    in_parallel([CONTROLLER, AGENT], |workload| {
        wait_for_rollout(workload)?;
        if workload == CONTROLLER && !has_kube_proxy {
            // The refresh only saves time, and may fail if an agent's pod is replaced meanwhile.
            refresh_discovery().ok();
        }
        Ok(())
    })
}

pub(super) fn uninstall() -> Result<()> {
    let mut helm = Host::Control.command("helm");
    helm.args(["uninstall", "lodestone", "--namespace", NAMESPACE]).read().map(drop)
}

fn wait_for_rollout(workload: &str) -> Result<()> {
    let timeout = format!("--timeout={}s", PATIENCE.as_secs());
    kubectl()
        .args(["rollout", "status", "--namespace", NAMESPACE, workload, &timeout])
        .read()
        .map(drop)
}

/// Annotates the agents' pods so that their mounted ConfigMap is refreshed. Without a ClusterIP,
/// that is how agents find new controller pods, and the kubelet otherwise takes a minute.
fn refresh_discovery() -> Result<()> {
    let query = ["get", "configmap/lodestone-discovery", "-ojsonpath={.metadata.resourceVersion}"];
    let version = kubectl().args(["--namespace", NAMESPACE]).args(query).read()?;
    kubectl()
        .args(["--namespace", NAMESPACE, "annotate", "pods", "--overwrite"])
        .arg("--selector=app.kubernetes.io/component=agent")
        .arg(format!("lodestone.test/discovery={version}"))
        .read()
        .map(drop)
}

pub(super) fn report() -> String {
    if !admin_kubeconfig().exists() {
        return String::new();
    }
    let ask = |args: &[&str]| {
        kubectl().args(["--namespace", NAMESPACE, "--request-timeout=10s"]).args(args).read()
    };
    let pods = match ask(&["get", "pods", "--output=wide"]) {
        Ok(pods) => pods,
        Err(error) => return format!("--- The API server does not answer: {error:#}\n"),
    };
    let mut report = format!("--- Pods in {NAMESPACE}\n{pods}");
    // A part that cannot be read, such as the previous log of a pod that never crashed, is left
    // out.
    let mut add = |title: String, args: &[&str]| {
        if let Ok(text) = ask(args) {
            report += &format!("--- {title}\n{text}");
        }
    };
    add(format!("Warnings in {NAMESPACE}"), &["events", "--types=Warning"]);
    for pod in pods.lines().skip(1).filter_map(|row| row.split_whitespace().next()) {
        add(format!("Log of {pod} before it restarted"), &["logs", pod, "--tail=20", "--previous"]);
        add(format!("Log of {pod}"), &["logs", pod, "--tail=40"]);
    }
    report
}
