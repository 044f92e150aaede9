//! The checks of `verify` that send packets, from this machine or from its pods.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::failure::FailedCheck;
use super::fixture::{NAME, PORT, create};
use crate::agents::{self, AGENT};
use crate::cluster::Cluster;
use crate::findings::CheckState;
use crate::wait;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Checks that `pod` leaves as `address`, by having it connect to this machine at `listen`.
pub async fn check_identity(
    cluster: &Cluster,
    pod: &Pod,
    listen: SocketAddr,
    address: IpAddr,
) -> Result<Result<String, FailedCheck>> {
    let listener = TcpListener::bind(listen)
        .await
        .with_context(|| format!("cannot listen on {}", listen.ip()))?;
    let server = listener.local_addr()?;
    let answer = async {
        loop {
            let (mut stream, peer) = listener.accept().await?;
            stream.write_all(peer.ip().to_string().as_bytes()).await.ok();
        }
    };
    let seen = tokio::select! {
        seen = connect_from(cluster, pod, server) => seen?,
        failure = answer => return failure,
    };
    Ok(match seen {
        Some(seen) if seen == address => Ok(format!("The pod leaves as {address}.")),
        Some(seen) => Err(FailedCheck {
            symptom: format!("The pod leaves as {seen}."),
            guess: "If this machine is in one of the cluster's own networks, that is meant: \
                        run this outside them.",
        }),
        None => Err(FailedCheck {
            symptom: format!("The pod cannot reach {server}."),
            guess: "Let it through this machine's firewall, or choose --port.",
        }),
    })
}

/// Checks that a deny policy closes the public address. If the CNI enforces no policy between pods
/// either, that is only a warning.
pub async fn check_policy(
    cluster: &Cluster,
    [server, neighbour]: &[Pod; 2],
    public: SocketAddr,
) -> Result<Result<(CheckState, &'static str), FailedCheck>> {
    create::<NetworkPolicy>(
        cluster,
        NAME,
        json!({}),
        json!({"podSelector": {}, "policyTypes": ["Ingress"]}),
    )
    .await?;
    let is_denied = async || Ok(wait::unless(connect(public).await.is_err(), "It still answers."));
    if cluster.until("the policy closes the address", is_denied).await.is_ok() {
        return Ok(Ok((CheckState::Ok, "A deny rule closes the address.")));
    }
    let ip = server
        .status
        .as_ref()
        .and_then(|status| status.pod_ip.as_ref())
        .context("the pod has no address")?;
    Ok(match connect_from(cluster, neighbour, SocketAddr::new(ip.parse()?, PORT)).await? {
        Some(_) => Ok((CheckState::Warning, "The CNI enforces no policy, between pods either.")),
        None => Err(FailedCheck {
            symptom: "A deny rule stops other pods, and not the public address.".into(),
            guess: "Do not rely on policies with this CNI.",
        }),
    })
}

/// Connects to the server pod. Returns this machine's address, and the source that the pod saw.
pub async fn connect(server: SocketAddr) -> Result<(IpAddr, IpAddr)> {
    let exchange = async {
        let (mut stream, mut seen) = (TcpStream::connect(server).await?, String::new());
        (&mut stream).take(64).read_to_string(&mut seen).await?;
        Ok((stream.local_addr()?.ip(), seen.parse()?))
    };
    timeout(CONNECT_TIMEOUT, exchange).await?
}

async fn connect_from(cluster: &Cluster, pod: &Pod, server: SocketAddr) -> Result<Option<IpAddr>> {
    let command = [AGENT, "verify", "call", &server.to_string()].map(String::from);
    Ok(agents::run(cluster, pod, command.into()).await?.parse().ok())
}
