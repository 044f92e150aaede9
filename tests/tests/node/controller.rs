//! A fake controller, which answers each report with a snapshot that lists the agent's node.

use std::path::Path;
use std::pin::Pin;

use futures::{Stream, StreamExt};
use lodestone_proto::agent::controller_server::{Controller, ControllerServer};
use lodestone_proto::agent::{self as wire, report};
use lodestone_proto::{EncodedUpdate, discovery};
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio_stream::wrappers::TcpListenerStream;
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tonic::{Request, Response, Status, Streaming};

use crate::namespace::Namespace;

pub const NODE: &str = "node1";

struct FakeController {
    addresses: Vec<wire::Address>,
    facts: watch::Sender<wire::Facts>,
}

#[tonic::async_trait]
impl Controller for FakeController {
    type SyncStream = Pin<Box<dyn Stream<Item = Result<EncodedUpdate, Status>> + Send>>;

    async fn sync(
        &self,
        reports: Request<Streaming<wire::Report>>,
    ) -> Result<Response<Self::SyncStream>, Status> {
        let (addresses, published) = (self.addresses.clone(), self.facts.clone());
        let update = move |report: Result<wire::Report, _>| {
            let report::Report::Facts(facts) = report.ok()?.report? else { return None };
            let nodes = vec![wire::Node {
                name: NODE.into(),
                links: facts.links.clone(),
                ..Default::default()
            }];
            published.send_replace(facts);
            Some(Ok(EncodedUpdate::from(wire::Update {
                snapshot: true,
                nodes,
                addresses: addresses.clone(),
                ..Default::default()
            })))
        };
        Ok(Response::new(reports.into_inner().map(update).filter_map(std::future::ready).boxed()))
    }

    async fn classify(
        &self,
        _: Request<wire::PodName>,
    ) -> Result<Response<wire::Classification>, Status> {
        Err(Status::unimplemented("these tests start no pod through the CNI"))
    }
}

/// Serves for as long as the runtime lives, and writes the agent's discovery files in `dir`.
pub fn start(
    node: &Namespace,
    dir: &Path,
    addresses: Vec<wire::Address>,
) -> (Runtime, watch::Receiver<wire::Facts>) {
    let listener = node.within(|| std::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    listener.set_nonblocking(true).unwrap();
    let signed = rcgen::generate_simple_self_signed([discovery::SERVER_NAME.into()]).unwrap();
    std::fs::write(dir.join(discovery::CA_BUNDLE), signed.cert.pem()).unwrap();
    std::fs::write(dir.join(discovery::ENDPOINTS), listener.local_addr().unwrap().to_string())
        .unwrap();
    std::fs::write(dir.join("token"), "any").unwrap();

    let (facts, reported) = watch::channel(wire::Facts::default());
    let tls = ServerTlsConfig::new()
        .identity(Identity::from_pem(signed.cert.pem(), signed.signing_key.serialize_pem()));
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    runtime.spawn(async move {
        let connections =
            TcpListenerStream::new(tokio::net::TcpListener::from_std(listener).unwrap());
        let service = ControllerServer::new(FakeController { addresses, facts });
        Server::builder().tls_config(tls).unwrap().serve_with_incoming(service, connections).await
    });
    (runtime, reported)
}
