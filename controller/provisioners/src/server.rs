//! Serves a backend on its socket.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;
use tonic::{Request, Response, Status};

use crate::contract::provisioner_server::{Provisioner, ProvisionerServer};
use crate::contract::{
    self, AdoptRequest, Adoption, Allocation, Capability, Class, Info, InfoRequest, Object,
    PinRule, Reservation,
};

/// A load balancer that can pin a Service to an address, and that either allocates addresses from a
/// class's ranges or adopts them from a provider.
#[tonic::async_trait]
pub trait Backend: Send + Sync + 'static {
    fn name(&self) -> &'static str;

    fn pin(&self, class: &Class) -> Result<PinRule, Status>;

    /// The backend's own objects for a class.
    fn objects(&self, _: &Class) -> Result<Vec<Object>, Status> {
        Ok(Vec::new())
    }

    /// Whether the provider holds the addresses. If so, `reservations` is called instead of
    /// `objects`.
    fn adopts(&self) -> bool {
        false
    }

    /// Every address that the provider has, by ID. An address that is left out counts as gone.
    async fn reservations(&self, _: &Class) -> Result<Vec<(String, Reservation)>, Status> {
        Err(Status::unimplemented("it does not adopt"))
    }
}

/// Serves `backend` on its socket in `socket_dir`, until SIGTERM.
pub async fn serve(backend: impl Backend, socket_dir: &Path) -> Result<()> {
    let socket = contract::socket(socket_dir, backend.name()).context("its name has a slash")?;
    // An earlier run may have left its socket behind.
    fs::remove_file(&socket).ok();
    let listener = UnixListener::bind(&socket)
        .with_context(|| format!("cannot listen on {}", socket.display()))?;
    let mut terminate = signal(SignalKind::terminate())?;
    tracing::info!(provisioner = backend.name(), "listening");
    let service = ProvisionerServer::new(Service(backend));
    tokio::select! {
        end = Server::builder().serve_with_incoming(service, UnixListenerStream::new(listener)) => Ok(end?),
        _ = terminate.recv() => Ok(()),
    }
}

struct Service<B>(B);

#[tonic::async_trait]
impl<B: Backend> Provisioner for Service<B> {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<Info>, Status> {
        let source = if self.0.adopts() { Capability::Adopt } else { Capability::Allocate };
        let capabilities = vec![source.into(), Capability::Pin.into()];
        Ok(Response::new(Info { name: self.0.name().into(), capabilities }))
    }

    async fn allocate(&self, request: Request<Class>) -> Result<Response<Allocation>, Status> {
        if self.0.adopts() {
            return Err(Status::unimplemented("it does not allocate"));
        }
        Ok(Response::new(Allocation { objects: self.0.objects(request.get_ref())? }))
    }

    async fn adopt(&self, request: Request<AdoptRequest>) -> Result<Response<Adoption>, Status> {
        let AdoptRequest { class, ids } = request.into_inner();
        let all = self.0.reservations(&class.unwrap_or_default()).await?;
        let all = std::collections::BTreeMap::from_iter(all);
        let mut adoption = Adoption::default();
        for id in ids {
            match all.get(&id) {
                Some(reservation) => _ = adoption.found.insert(id, reservation.clone()),
                None => adoption.gone.push(id),
            }
        }
        Ok(Response::new(adoption))
    }

    async fn pin(&self, request: Request<Class>) -> Result<Response<PinRule>, Status> {
        self.0.pin(request.get_ref()).map(Response::new)
    }
}
