//! The HTTP endpoints: the kubelet's health probes, and the metrics.

use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

use super::Status;

pub async fn serve(listener: TcpListener, status: Arc<Status>, sessions: impl Collector) {
    let mut registry = Registry::with_prefix("lodestone");
    registry.register_collector(Box::new(status.clone()));
    registry.register_collector(Box::new(sessions));
    let registry = Arc::new(registry);

    let probed = status.clone();
    let alive = async move || match probed.is_alive() {
        true => (StatusCode::OK, "alive\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "the agent's loop is stuck\n"),
    };
    let ready = async move || match status.is_ready() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "waiting for an uplink and the controller\n"),
    };
    let metrics = async move || {
        let text = tokio::task::spawn_blocking(move || {
            let mut text = String::new();
            encode(&mut text, &registry).map(|()| text)
        });
        let text = text.await.ok().and_then(Result::ok).ok_or(StatusCode::INTERNAL_SERVER_ERROR)?;
        Ok::<_, StatusCode>((
            [(header::CONTENT_TYPE, lodestone_telemetry::metrics::CONTENT_TYPE)],
            text,
        ))
    };
    let routes = Router::new()
        .route("/healthz", get(alive))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics));
    if let Err(error) = axum::serve(listener, routes).await {
        tracing::error!("the metrics server stopped: {error}");
    }
}
