//! Proves which node an agent runs on.

use std::net::SocketAddr;
use std::sync::Arc;

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use kube::api::PostParams;
use kube::{Api, Client};
use tonic::Status;
use tonic::metadata::MetadataMap;

use super::source_limiter::SourceLimiter;
use crate::apiserver::in_time;

const AUDIENCE: &str = "lodestone";
const SERVICE_ACCOUNT: &str = "lodestone-agent";
const NODE_NAME: &str = "authentication.kubernetes.io/node-name";

pub struct Authenticator {
    reviews: Api<TokenReview>,
    username: String,
    /// Anyone who can reach the port can cause a TokenReview, so each source address is limited.
    limiter: Arc<SourceLimiter>,
}

impl Authenticator {
    pub fn new(client: &Client) -> Self {
        Self {
            reviews: Api::all(client.clone()),
            username: format!(
                "system:serviceaccount:{}:{SERVICE_ACCOUNT}",
                client.default_namespace()
            ),
            limiter: Arc::default(),
        }
    }

    pub async fn node(
        &self,
        metadata: &MetadataMap,
        source: Option<SocketAddr>,
    ) -> Result<String, Status> {
        let header = metadata.get("authorization").and_then(|value| value.to_str().ok());
        let token = header.and_then(|header| header.strip_prefix("Bearer "));
        let token = token.ok_or_else(|| Status::unauthenticated("send a bearer token"))?;
        let spec = TokenReviewSpec {
            audiences: Some(vec![AUDIENCE.into()]),
            token: Some(token.trim().into()),
        };
        let (reviews, username) = (self.reviews.clone(), self.username.clone());
        let review = async move {
            let review = TokenReview { spec, ..TokenReview::default() };
            let review =
                in_time(async { Ok(reviews.create(&PostParams::default(), &review).await?) });
            node_of(review.await.map_err(unavailable)?.status.unwrap_or_default(), &username)
        };
        self.limiter.run(source.map(|source| source.ip()), review).await.map_err(unavailable)?
    }
}

fn unavailable(error: anyhow::Error) -> Status {
    tracing::warn!("cannot review a token: {error:#}");
    Status::unavailable("the API server cannot review the token now")
}

/// Returns the node that the token is bound to. Any pod can get a token with its node's name and
/// our audience, so the token must also be of the agents' service account.
fn node_of(review: TokenReviewStatus, username: &str) -> Result<String, Status> {
    let for_us = review.audiences.iter().flatten().any(|audience| audience == AUDIENCE);
    if review.authenticated != Some(true) || !for_us {
        return Err(Status::unauthenticated(format!("not a valid token for audience {AUDIENCE}")));
    }
    let user = review.user.unwrap_or_default();
    if user.username.as_deref() != Some(username) {
        return Err(Status::permission_denied(format!("only {username} may connect")));
    }
    let node = user.extra.and_then(|mut extra| extra.remove(NODE_NAME)?.pop());
    node.ok_or_else(|| Status::permission_denied("the token must be bound to a pod on a node"))
}
