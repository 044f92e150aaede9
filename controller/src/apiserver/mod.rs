//! The I/O with the API server.

pub mod default_class;
pub mod json_object;
pub mod lease;
pub mod rollout;
pub mod taints;
pub mod watch;
pub mod writer;

use std::time::Duration;

use anyhow::{Context, Result};
use kube::Client;
use kube::api::Api;

use self::json_object::JsonObject;
use crate::object::Kind;

/// Names the controller in `managedFields`.
pub const FIELD_MANAGER: &str = "lodestone-controller";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// An API that yields JSON. The cache parses objects one by one, so that a bad one cannot break a
/// whole list.
pub fn untyped(client: &Client, kind: Kind, namespace: &str) -> Api<JsonObject> {
    match namespace {
        "" => Api::all_with(client.clone(), &kind.resource()),
        _ => Api::namespaced_with(client.clone(), namespace, &kind.resource()),
    }
}

/// Puts a deadline on `requests`, because the client waits for ever on a silent connection.
pub async fn in_time<T>(requests: impl Future<Output = Result<T>>) -> Result<T> {
    within(REQUEST_TIMEOUT, requests).await
}

async fn within<T>(limit: Duration, requests: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, requests).await.context("the API server did not answer")?
}
