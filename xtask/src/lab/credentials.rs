//! Who may call the API server. Each lab makes its own tokens and keys.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::paths::{credential, kubeconfig};
use super::{API_PORT, Family, Host, Options};
use crate::process::{Run, command};
use crate::workspace;

/// The API server's certificate, which it writes with its own CA when it first starts.
pub(super) fn certificate() -> PathBuf {
    credential("apiserver.crt")
}

pub(super) fn create(options: &Options) -> Result<()> {
    DirBuilder::new().mode(0o700).create(credential(""))?;
    command("openssl")
        .args(["ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out"])
        .arg(credential("service-accounts.key"))
        .read()?;

    let mut tokens = add_client("admin", "admin", "system:masters")?;
    tokens += &add_client("kube-proxy", "system:kube-proxy", "system:authenticated")?;
    for node in options.node_hosts() {
        tokens += &add_client(&node.to_string(), &format!("system:node:{node}"), "system:nodes")?;
    }
    workspace::write(&credential("tokens.csv"), tokens)
}

/// Writes a client's kubeconfig, and returns its line of the API server's token file.
fn add_client(client: &str, user: &str, group: &str) -> Result<String> {
    let token = command("openssl").args(["rand", "-hex", "16"]).read()?;
    let token = token.trim();
    let server = format!("https://{}:{API_PORT}", Host::Control.address(Family::V4));
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority": certificate()}}],
        "users": [{"name": client, "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": client}}],
        "current-context": "lab",
    });
    workspace::write(&kubeconfig(client), config.to_string())?;
    Ok(format!("{token},{user},{client},{group}\n"))
}
