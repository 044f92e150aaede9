//! Serves `/healthz`, `/readyz` and `/metrics`.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use lodestone_telemetry::metrics::{self, encode_family};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot, watch};

const ENGINE_TIMEOUT: Duration = Duration::from_secs(4);

type Failure = (StatusCode, &'static str);

#[derive(Clone)]
pub struct Metrics {
    pub leader: Gauge,
    pub agents: Gauge,
    pub writes: Family<[(&'static str, String); 2], Counter>,
    pub programming: Histogram,
    engine: watch::Sender<Option<mpsc::Sender<Question>>>,
}

/// A request to the leader's engine. Any answer, even an empty one, shows that the engine runs.
pub struct Question {
    pub wants_inventory: bool,
    pub answer: oneshot::Sender<Vec<metrics::MetricFamily>>,
}

impl Metrics {
    pub fn new() -> Self {
        Self {
            leader: Gauge::default(),
            agents: Gauge::default(),
            writes: Family::default(),
            programming: Histogram::new(exponential_buckets(0.001, 2.0, 15)),
            engine: watch::Sender::new(None),
        }
    }

    /// Routes questions to the returned receiver, until it is dropped.
    pub fn take_questions(&self) -> mpsc::Receiver<Question> {
        let (questions, inbox) = mpsc::channel(1);
        self.engine.send_replace(Some(questions));
        inbox
    }

    /// Asks the engine. A replica that does not lead has none, and gets an empty answer.
    async fn ask(&self, wants_inventory: bool) -> Result<Vec<metrics::MetricFamily>, Failure> {
        let (engine, (answer, answered)) = (self.engine.borrow().clone(), oneshot::channel());
        let exchange = async {
            engine?.send(Question { wants_inventory, answer }).await.ok()?;
            answered.await.ok()
        };
        let inventory = tokio::time::timeout(ENGINE_TIMEOUT, exchange).await;
        inventory
            .map(Option::unwrap_or_default)
            .or(Err((StatusCode::SERVICE_UNAVAILABLE, "the engine is stuck")))
    }

    async fn scrape(self) -> Result<String, Failure> {
        let mut registry = Registry::with_prefix("lodestone");
        registry.register_collector(Box::new(InventoryMetrics(self.ask(true).await?)));
        let own = registry.sub_registry_with_prefix("controller");
        own.register("leader", "1 while this replica leads and is synced", self.leader);
        own.register("agents", "Open streams to agents", self.agents);
        own.register("api_writes", "Writes to the API server, by kind and outcome", self.writes);
        own.register(
            "programming_seconds",
            "From sending a change to a node until its maps have it",
            self.programming,
        );
        let mut text = String::new();
        encode(&mut text, &registry)
            .or(Err((StatusCode::INTERNAL_SERVER_ERROR, "cannot encode")))?;
        Ok(text)
    }
}

#[derive(Debug)]
struct InventoryMetrics(Vec<metrics::MetricFamily>);

impl Collector for InventoryMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|family| encode_family(&mut encoder, family))
    }
}

/// Serves the endpoints. `is_ready` fails with a message of what the replica still waits for.
pub async fn serve(
    listener: TcpListener,
    metrics: Metrics,
    is_ready: impl Fn() -> Result<(), &'static str> + Clone + Send + Sync + 'static,
) -> Result<()> {
    let probed = metrics.clone();
    let alive = async move || probed.ask(false).await.map(|_| "ok");
    let scrape = async move || {
        metrics.scrape().await.map(|text| ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], text))
    };
    let ready = move || {
        let state = is_ready().map_err(|missing| (StatusCode::SERVICE_UNAVAILABLE, missing));
        std::future::ready(state.map(|()| "ok"))
    };
    let routes = Router::new()
        .route("/healthz", get(alive))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape));
    Ok(axum::serve(listener, routes).await?)
}
