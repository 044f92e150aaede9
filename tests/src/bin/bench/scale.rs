//! The controller's restart among many claims, endpoints and agents, beside a tenth as many.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::{ConfigMap, Node, ServiceAccount};
use lodestone_proto::discovery::CA_BUNDLE;
use lodestone_tests::manifest::{Manifest, toolbox};
use lodestone_tests::{Class, Host, Scenario};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::runtime::Runtime;
use tokio::time::sleep;
use xtask::lab::{NAMESPACE, Options};
use xtask::process::PATIENCE;

use crate::many_services::{self, RANGES};
use crate::report::Row;
use crate::simulated::Fleet;
use crate::usage;

const ENDPOINTS_PER_SERVICE: u32 = 10;
const SERVICES_PER_AGENT: usize = 10;
/// The real nodes, which run the pods and the controller. Their agents are simulated too.
const REAL: [Host; 2] = [Host::Node(1), Host::Node(2)];
const REST: Duration = Duration::from_secs(10);
const TENTH: &str = "a tenth of the size";

pub fn lab() -> Options {
    let mut lab = crate::failover::lab_with_controller_on(2);
    lab.set.push("agent.nodeSelector.agent=none".into());
    Options { no_kube_proxy: true, ..lab }
}

struct Restart {
    /// Seconds from the start of the process until one agent has its state, and until all have.
    ready: f64,
    all_synced: f64,
    peak_megabytes: f64,
    writes: f64,
}

pub async fn run(services: u16) -> Result<Vec<Row>> {
    let scenario = Scenario::exclusive().await.without_clean_up();
    let class = Class::with_ranges(&scenario, &RANGES, &REAL).await;
    scenario.create(toolbox("web").replicas(ENDPOINTS_PER_SERVICE)).await;
    let pods = scenario.until_running("web").await;
    let discovery = scenario.in_namespace(NAMESPACE).get::<ConfigMap>("lodestone-discovery").await;
    let bundle = discovery.data.and_then(|mut data| data.remove(CA_BUNDLE)).context("no CA")?;
    let fleet = Fleet::new(many_services::controller_address(&scenario).await?, &bundle)?;
    // The runtime's thread starts in the network namespace of the controller's node.
    let runtime =
        || tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = Background(Some(REAL[1].within(runtime)??));

    let (mut restarts, mut size, mut agents) = (Vec::new(), 0, 0);
    for wanted in [services / 10, services].map(usize::from) {
        let mut join = async |count: usize| {
            while agents < count {
                let token = token_for(&scenario, agents).await?;
                runtime.spawn(fleet.clone().agent(agents, token));
                agents += 1;
            }
            until(|| fleet.synced() == agents).await
        };
        join(REAL.len()).await?;
        many_services::create(&scenario, &class, size..wanted, &[&pods]).await?;
        join(wanted / SERVICES_PER_AGENT).await?;
        many_services::until_api_is_quiet(&scenario, Duration::from_secs(3)).await?;
        restarts.push(restart(&scenario, &fleet).await?);
        size = wanted;
    }

    let [small, large] = &restarts[..] else { unreachable!("there are two sizes") };
    let row = |what: &str, unit, pick: fn(&Restart) -> f64| {
        let name = format!("scale, {services} Services, {agents} agents, {what}");
        Row::new(name, unit, vec![pick(large)], TENTH, vec![pick(small)])
    };
    Ok(vec![
        row("ready after a restart", "s", |restart| restart.ready),
        row("every agent has its snapshot", "s", |restart| restart.all_synced),
        row("controller's peak memory", "MB", |restart| restart.peak_megabytes),
        row("API writes, from the restart on", "writes", |restart| restart.writes),
    ])
}

async fn restart(scenario: &Scenario, fleet: &Fleet) -> Result<Restart> {
    let (old, agents) = (usage::controller()?, fleet.synced());
    kill_process(Pid::from_raw(old).context("no process")?, Signal::TERM)?;
    until(|| fleet.synced() == 0 && usage::controller().is_ok_and(|new| new != old)).await?;
    let start = Instant::now();
    until(|| fleet.synced() > 0).await?;
    let ready = start.elapsed().as_secs_f64();
    until(|| fleet.synced() == agents).await?;
    let all_synced = start.elapsed().as_secs_f64();
    sleep(REST).await;
    let writes =
        many_services::api_writes(many_services::controller_address(scenario).await?).await? as f64;
    let peak_megabytes = usage::megabytes(usage::controller()?, "VmHWM")?;
    Ok(Restart { ready, all_synced, peak_megabytes, writes })
}

/// Waits until `holds`. It polls often, because the wait is what is measured.
async fn until(holds: impl Fn() -> bool) -> Result<()> {
    let start = Instant::now();
    while !holds() {
        ensure!(start.elapsed() < PATIENCE, "the controller and its agents do not settle");
        sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

async fn token_for(scenario: &Scenario, number: usize) -> Result<String> {
    let name = REAL.get(number).map_or_else(|| format!("simulated-{number}"), Host::to_string);
    if number >= REAL.len() {
        scenario.create(Manifest::<Node>::new(&name)).await;
    }
    let request: TokenRequest = serde_json::from_value(json!({"spec": {
        "audiences": ["lodestone"],
        "expirationSeconds": 86_400,
        "boundObjectRef": {"apiVersion": "v1", "kind": "Node", "name": name},
    }}))?;
    let accounts = scenario.in_namespace(NAMESPACE).api::<ServiceAccount>();
    let issued =
        accounts.create_token_request("lodestone-agent", &Default::default(), &request).await?;
    Ok(issued.status.context("no token")?.token)
}

/// A runtime that may be dropped within another.
struct Background(Option<Runtime>);

impl Background {
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.as_ref().map(|runtime| runtime.spawn(task));
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
