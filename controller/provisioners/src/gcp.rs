//! Regional static addresses, on GKE's passthrough load balancers.

use std::env;

use http::Request;
use reqsign_core::{Context, Signer};
use reqsign_google::{Credential, DefaultCredentialProvider, RequestSigner};
use serde::Deserialize;
use serde_json::Value;
use tonic::Status;

use crate::contract::{Class, IDS, PinRule, Reservation};
use crate::parameters::identifier;
use crate::{Backend, cloud, marks, parameters};

const FIELDS: [&str; 2] = ["options.project", "options.region"];
const SCOPE: &str = "https://www.googleapis.com/auth/compute.readonly";

pub struct Gcp {
    context: Context,
    signer: Signer<Credential>,
    endpoint: String,
}

impl Gcp {
    /// Reads the same environment variables as gcloud and Google's libraries.
    pub fn from_environment() -> anyhow::Result<Self> {
        let mut credentials = DefaultCredentialProvider::builder();
        if env::var("NO_GCE_CHECK").is_ok_and(|value| value.eq_ignore_ascii_case("true")) {
            credentials = credentials.no_vm_metadata();
        }
        let mut signer = RequestSigner::new("compute").with_scope(SCOPE);
        if let Ok(uri) = env::var("CLOUDSDK_AUTH_TOKEN_HOST") {
            signer = signer.with_token_uri(uri)?;
        }
        let endpoint = env::var("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE");
        let endpoint = endpoint.as_deref().unwrap_or("https://compute.googleapis.com/compute/v1");
        let context = cloud::context();
        Ok(Self {
            signer: Signer::new(context.clone(), credentials.build(), signer),
            context,
            endpoint: endpoint.trim_end_matches('/').into(),
        })
    }

    async fn page(&self, url: &str, token: &str) -> Result<Page, Status> {
        let token: String = form_urlencoded::byte_serialize(token.as_bytes()).collect();
        let request = Request::get(if token.is_empty() {
            url.into()
        } else {
            format!("{url}?pageToken={token}")
        });
        let response = cloud::get(&self.context, &self.signer, request).await?;
        if !response.status().is_success() {
            let refusal: Value = serde_json::from_slice(response.body()).unwrap_or_default();
            let why = refusal["error"]["message"].as_str().unwrap_or_default();
            let status = response.status();
            return Err(Status::unavailable(format!(
                "GCP answers {status} to compute.addresses.list. {why}"
            )));
        }
        let page = serde_json::from_slice::<Page>(response.body()).ok();
        page.filter(|page| page.kind == "compute#addressList")
            .ok_or_else(|| Status::unavailable("GCP's answer is not a list of addresses."))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    kind: String,
    #[serde(default)]
    items: Vec<ReservedAddress>,
    #[serde(default)]
    next_page_token: String,
}

#[derive(Deserialize)]
struct ReservedAddress {
    name: String,
    /// The address is empty while it is being reserved.
    #[serde(default)]
    address: String,
    #[serde(default)]
    status: String,
}

#[tonic::async_trait]
impl Backend for Gcp {
    fn name(&self) -> &'static str {
        "gcp.cozystack.io"
    }

    fn adopts(&self) -> bool {
        true
    }

    fn pin(&self, class: &Class) -> Result<PinRule, Status> {
        parameters(class, &FIELDS)?;
        let annotations = marks([("networking.gke.io/load-balancer-ip-addresses", IDS)]);
        Ok(PinRule { annotations, ..PinRule::default() })
    }

    /// Lists all addresses, because a 404 for a single one could also mean that its project is
    /// missing.
    async fn reservations(&self, class: &Class) -> Result<Vec<(String, Reservation)>, Status> {
        let parameters = parameters(class, &FIELDS)?;
        let (project, region) =
            (identifier(&parameters, "project")?, identifier(&parameters, "region")?);
        let url = format!("{}/projects/{project}/regions/{region}/addresses", self.endpoint);
        let (mut all, mut token) = (Vec::new(), String::new());
        loop {
            let page = self.page(&url, &token).await?;
            all.extend(page.items.into_iter().map(|ReservedAddress { name, address, status }| {
                (name, Reservation { address, in_use: status == "IN_USE" })
            }));
            token = page.next_page_token;
            if token.is_empty() {
                return Ok(all);
            }
        }
    }
}
