//! Accepts TLS connections with the current certificate, on every replica whether or not it leads.

use std::io;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use anyhow::Result;
use futures::future::ready;
use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::Timestamp;
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client};
use rustls::ServerConfig;

use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::certificates::{self, SECRET, load, provider};
use crate::apiserver::watch;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES_AT_ONCE: usize = 1024;

/// Server keys, with their creation times.
#[derive(Debug, Default)]
pub struct Keys(RwLock<Vec<(i64, Arc<CertifiedKey>)>>);

impl Keys {
    pub fn is_loaded(&self) -> bool {
        self.0.read().is_ok_and(|keys| !keys.is_empty())
    }

    /// Watches the certificates' Secret, and reloads the keys when it changes. It never returns.
    pub async fn follow(&self, client: &Client) {
        let api = Api::<Secret>::default_namespaced(client.clone());
        let config = Config::default().fields(&format!("metadata.name={SECRET}"));
        let events = watch::events(api, config).for_each(|event| {
            if let (Event::Apply(secret) | Event::InitApply(secret), Ok(mut keys)) =
                (event, self.0.write())
            {
                let generations = certificates::read(&secret);
                *keys =
                    generations.iter().filter_map(|g| Some((g.created, load(g).ok()?))).collect();
            }
            ready(())
        });
        events.await;
    }
}

impl ResolvesServerCert for Keys {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        certificates::to_serve(&self.0.read().ok()?, Timestamp::now()).cloned()
    }
}

pub fn incoming(
    listener: TcpListener,
    keys: Arc<Keys>,
) -> Result<impl Stream<Item = io::Result<TlsStream<TcpStream>>>> {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(keys);
    config.alpn_protocols = vec![b"h2".into()];
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let accepted = stream::unfold(listener, |listener| async {
        loop {
            match listener.accept().await {
                Ok((tcp, _)) => return Some((tcp, listener)),
                Err(error) => tracing::warn!(%error, "cannot accept a connection"),
            }
            sleep(Duration::from_millis(100)).await;
        }
    });
    let handshakes = accepted.map(move |tcp| {
        let acceptor = acceptor.clone();
        async move {
            tcp.set_nodelay(true)?;
            timeout(HANDSHAKE_TIMEOUT, acceptor.accept(tcp)).await?
        }
    });
    Ok(handshakes.buffer_unordered(MAX_HANDSHAKES_AT_ONCE).filter(|handshake| {
        if let Err(error) = handshake {
            tracing::debug!(%error, "a TLS handshake failed");
        }
        ready(handshake.is_ok())
    }))
}
