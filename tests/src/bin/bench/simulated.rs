//! Agents with no datapath, on the real stream: each has its own node, token and connection.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;
use lodestone_proto::agent::{Ack, Facts, Hook, Link, Report, report};
use lodestone_proto::discovery::SERVER_NAME;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Request;
use tonic::client::Grpc;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

/// The fields of an `Update` that an acknowledgement needs. Decoding the rest a thousand times
/// would take CPU from the controller.
#[derive(prost::Message)]
struct UpdateHeader {
    #[prost(uint64, tag = "2")]
    revision: u64,
    #[prost(bool, tag = "4")]
    more: bool,
}

#[derive(Clone)]
pub struct Fleet {
    controller: Endpoint,
    synced: Arc<AtomicUsize>,
}

impl Fleet {
    pub fn new(controller: IpAddr, bundle: &str) -> Result<Self> {
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(bundle));
        let endpoint = Channel::from_shared(format!("https://{controller}:9743"))?;
        Ok(Self {
            controller: endpoint.tls_config(tls.domain_name(SERVER_NAME))?,
            synced: Arc::default(),
        })
    }

    /// Returns how many agents have an open stream and have received a complete snapshot on it.
    pub fn synced(&self) -> usize {
        self.synced.load(Ordering::Relaxed)
    }

    /// Follows the controller for ever.
    pub async fn agent(self, number: usize, token: String) {
        loop {
            let mut is_synced = false;
            // The stream fails while the controller restarts.
            self.follow(number, &token, &mut is_synced).await.ok();
            self.synced.fetch_sub(is_synced.into(), Ordering::Relaxed);
            tokio::time::sleep(Duration::from_millis(fastrand::u64(500..2000))).await;
        }
    }

    async fn follow(&self, number: usize, token: &str, is_synced: &mut bool) -> Result<()> {
        let (reports, outgoing) = mpsc::unbounded_channel();
        let send = |report| {
            reports
                .send(Report { report: Some(report) })
                .map_err(|_| anyhow::anyhow!("the stream has ended"))
        };
        send(report::Report::Facts(facts(number)))?;
        let mut request = Request::new(UnboundedReceiverStream::new(outgoing));
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse()?);

        let mut client = Grpc::new(self.controller.connect().await?);
        client.ready().await?;
        let (path, codec) =
            ("/lodestone.agent.v1.Controller/Sync".parse()?, tonic_prost::ProstCodec::default());
        let mut updates = client.streaming(request, path, codec).await?.into_inner();
        while let Some(UpdateHeader { revision, more }) = updates.message().await? {
            if !more {
                send(report::Report::Ack(Ack { revision, ..Ack::default() }))?;
                let is_first = !std::mem::replace(is_synced, true);
                self.synced.fetch_add(is_first.into(), Ordering::Relaxed);
            }
        }
        Ok(())
    }
}

fn facts(number: usize) -> Facts {
    let [high, low] = (number as u16 + 2).to_be_bytes();
    let link = Link {
        name: "eth0".into(),
        mac: format!("02:00:00:01:{high:02x}:{low:02x}"),
        addresses: vec![format!("10.200.{high}.{low}/16"), format!("fd00:200::{high}:{low}/64")],
        gateways: vec!["10.200.0.1".into(), "fd00:200::1".into()],
        hook: Hook::Xdp.into(),
        ..Link::default()
    };
    Facts { links: vec![link], ..Facts::default() }
}
