//! The controller's dealings with the API server.

pub mod default_class;
pub mod lean;
pub mod lease;
pub mod rollout;
pub mod taints;
pub mod watch;
pub mod writer;

use std::time::Duration;

use anyhow::{Context, Result};
use kube::Client;
use kube::api::Api;

use self::lean::Lean;
use crate::object::Kind;

/// Names the controller in `managedFields`.
pub const FIELD_MANAGER: &str = "lodestone-controller";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// The index reads objects from JSON one by one, so a bad one cannot break a whole list.
pub fn untyped(client: &Client, kind: Kind, namespace: &str) -> Api<Lean> {
    match namespace {
        "" => Api::all_with(client.clone(), &kind.resource()),
        _ => Api::namespaced_with(client.clone(), namespace, &kind.resource()),
    }
}

/// The client waits for ever on a connection that has gone silent.
pub async fn in_time<T>(requests: impl Future<Output = Result<T>>) -> Result<T> {
    within(REQUEST_TIMEOUT, requests).await
}

async fn within<T>(limit: Duration, requests: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, requests).await.context("the API server did not answer")?
}
