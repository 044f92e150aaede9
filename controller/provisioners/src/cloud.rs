//! Signed, read-only requests to a cloud's API.

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use reqsign_core::{Context, Error, HttpSend, OsEnv, Signer, SigningCredential};
use reqsign_crypto_rustcrypto::RustCryptoProvider;
use reqsign_file_read_tokio::TokioFileRead;
use rustls::crypto::ring;
use tonic::Status;

/// This is enough for about a hundred thousand addresses.
const MAX_RESPONSE_BYTES: usize = 64 << 20;

/// The environment, files and HTTP client through which a signer finds its credentials.
#[allow(deprecated, reason = "rustls flags ring for its lack of post-quantum key exchange")]
pub fn context() -> Context {
    // The root certificates are compiled in, because the container image has none.
    let tls = HttpsConnectorBuilder::new().with_provider_and_webpki_roots(ring::default_provider());
    let connector = tls.expect("ring has the default versions of TLS").https_or_http();
    let client = Client::builder(TokioExecutor::new()).build(connector.enable_http1().build());
    Context::new()
        .with_crypto(RustCryptoProvider::new())
        .with_file_read(TokioFileRead)
        .with_env(OsEnv)
        .with_http_send(Http(client))
}

pub async fn get<K: SigningCredential>(
    context: &Context,
    signer: &Signer<K>,
    request: http::request::Builder,
) -> Result<Response<Bytes>, Status> {
    let request =
        request.body(Bytes::new()).map_err(|error| Status::internal(error.to_string()))?;
    let (mut head, body) = request.into_parts();
    signer.sign(&mut head, None).await.map_err(|error| {
        Status::unauthenticated(format!("it has no usable credentials: {error}"))
    })?;
    let host = head.uri.host().unwrap_or_default().to_owned();
    let response = context.http_send(Request::from_parts(head, body)).await;
    response.map_err(|error| Status::unavailable(format!("{host} does not answer: {error}")))
}

#[derive(Debug)]
struct Http(Client<HttpsConnector<HttpConnector>, Full<Bytes>>);

impl HttpSend for Http {
    async fn http_send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, Error> {
        let exchange = async {
            let (head, body) = self.0.request(request.map(Full::new)).await?.into_parts();
            let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await;
            anyhow::Ok(Response::from_parts(
                head,
                body.map_err(anyhow::Error::from_boxed)?.to_bytes(),
            ))
        };
        exchange.await.map_err(|error| Error::unexpected(error.root_cause().to_string()))
    }
}
