//! Finding the controller's replicas, and connecting and authenticating to one.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use lodestone_proto::discovery;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const KEEPALIVE: Duration = Duration::from_secs(5);

/// Reads the controller's CA and its replicas' addresses from the mounted ConfigMap.
pub fn discover(dir: &Path) -> Result<(Certificate, Vec<SocketAddr>)> {
    let ca = Certificate::from_pem(read(&dir.join(discovery::CA_BUNDLE))?);
    let listed = read(&dir.join(discovery::ENDPOINTS))?;
    Ok((ca, listed.split_whitespace().map(str::parse).collect::<Result<_, _>>()?))
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| path.display().to_string())
}

/// The kubelet renews the token, so it is read each time.
pub fn authorized<T>(message: T, token_file: &Path) -> Result<tonic::Request<T>> {
    let mut request = tonic::Request::new(message);
    let bearer = format!("Bearer {}", read(token_file)?.trim());
    request.metadata_mut().insert("authorization", bearer.parse()?);
    Ok(request)
}

pub async fn connect(address: SocketAddr, ca: Certificate) -> Result<Channel> {
    let tls = ClientTlsConfig::new().ca_certificate(ca).domain_name(discovery::SERVER_NAME);
    let endpoint = Endpoint::from_shared(format!("https://{address}"))?
        .tls_config(tls)?
        .http2_keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE);
    Ok(tokio::time::timeout(CONNECT_TIMEOUT, endpoint.connect()).await??)
}
