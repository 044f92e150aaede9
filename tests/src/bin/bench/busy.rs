//! Whether a live node is declared lost while every core is busy.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use kube::Api;
use lodestone_api::PublicIPNode;
use lodestone_tests::{Class, Scenario, Workloads, until_lost};
use tokio::time::sleep;

use crate::report::Row;

const THREADS_PER_CORE: usize = 4;

static IS_OVER: AtomicBool = AtomicBool::new(false);

pub async fn run(minutes: u16) -> Result<Vec<Row>> {
    let scenario = Scenario::exclusive().await.without_clean_up();
    let (nodes, class) = (scenario.nodes(), Class::on(&scenario, &scenario.nodes()).await);
    let workloads = Workloads::on(nodes[0], &scenario, &class).await;
    let mut traffic = workloads.open_connections(100).await;

    for _ in 0..THREADS_PER_CORE * thread::available_parallelism()?.get() {
        thread::spawn(|| {
            while !IS_OVER.load(Relaxed) {
                std::hint::spin_loop();
            }
        });
    }
    traffic.survive("Every core is busy", sleep(Duration::from_mins(minutes.into()))).await;
    IS_OVER.store(true, Relaxed);

    // A node's incarnation starts at 0, and rises only when the node is declared lost.
    until_lost(0, &nodes).await;
    class.until_agents_know(&nodes).await;
    let recorded = Api::<PublicIPNode>::all(scenario.client()).list(&Default::default()).await?;
    let lost = recorded.iter().filter(|node| node.spec.life > 0).count() as f64;
    let name = format!("busy, live nodes declared lost in {minutes} minutes");
    Ok(vec![Row::against_target(&name, "nodes", lost, 0.0)])
}
