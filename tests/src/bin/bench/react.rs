//! From the start of an API write to the first datagram that reaches the right pod.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Service;
use lodestone_api::CLAIM_ANNOTATION;
use lodestone_tests::manifest::{load_balancer, toolbox};
use lodestone_tests::{Family, Host, Netns, RunningPod};
use serde_json::json;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::many_services::{ManyServices, selectorless, slice};
use crate::report::Row;
use crate::side_by_side::{
    BACK, FRONT, KUBE_PROXY, SPARE_PORT, Testbed, give_to_kube_proxy, of_the_baseline,
    route_to_the_baseline,
};

const INTERVAL: Duration = Duration::from_millis(1);
const LIMIT: Duration = Duration::from_secs(60);
const PORT: u16 = 80;
/// How many samples each side takes, and its pause before each. kube-proxy's is long enough that
/// its limit of one sync a second does not count against it.
const PACE: [(u8, Duration); 2] =
    [(100, Duration::from_millis(150)), (9, Duration::from_millis(2500))];
pub const P99_TARGET_MS: f64 = 50.0;

pub async fn run(testbed: &Testbed, many: &ManyServices) -> Result<Vec<Row>> {
    let ours = measure(testbed, many, 0).await?;
    many.start_kube_proxy(&testbed.scenario, &FRONT[1..]).await;
    let theirs = measure(testbed, many, 1).await?;
    let mut rows = Vec::new();
    for ((case, ours), theirs) in ["attachment", "endpoint change"].iter().zip(ours).zip(theirs) {
        let name = format!("react, {case}, {}", many.label());
        let p99 = p99(&ours);
        rows.push(Row::new(name.clone(), "ms", ours, KUBE_PROXY, theirs));
        rows.push(Row::against_target(&format!("{name}, p99"), "ms", p99, P99_TARGET_MS));
    }
    Ok(rows)
}

pub fn p99(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * 99).div_ceil(100) - 1]
}

/// Returns one side's samples for attachments, and then for changes of endpoint.
async fn measure(testbed: &Testbed, many: &ManyServices, side: usize) -> Result<[Vec<f64>; 2]> {
    let (scenario, (count, pause)) = (&testbed.scenario, PACE[side]);
    let other = format!("other-{side}");
    scenario.create(toolbox(&other).on(BACK[side])).await;
    let pods = [many.pods[side].clone(), scenario.until_running(&other).await.remove(0)];

    let (mut attachments, mut changes) = (Vec::new(), Vec::new());
    for number in 0..count {
        let name = format!("react-{side}-{number}");
        let endpoints = |pod: usize| slice(&name, Family::V4, (PORT, SPARE_PORT), &pods[pod..=pod]);
        let service = load_balancer(&name).spec(selectorless(Family::V4, &[PORT]));
        scenario.create(endpoints(0)).await;
        let address = if side == 0 {
            scenario.create(service).await;
            scenario.create(many.class.claim(&name).spec(json!({"family": "IPv4"}))).await;
            scenario.until_bound(&name).await[0]
        } else {
            scenario.create(service.spec(of_the_baseline())).await;
            let address = Ipv4Addr::new(198, 19, 0, 1 + number).into();
            route_to_the_baseline(address).map(|()| address)?
        };
        let attach = async {
            let annotation = json!({"metadata": {"annotations": {CLAIM_ANNOTATION: name}}});
            match side {
                0 => scenario.try_patch::<Service>(&name, annotation).await.map(drop)?,
                _ => give_to_kube_proxy(scenario, &name, &[address]).await?,
            }
            Ok(())
        };
        sleep(pause).await;
        attachments.push(time(attach, address, &pods[0]).await?);
        sleep(pause).await;
        let change = async {
            scenario.update(endpoints(1)).await;
            Ok(())
        };
        changes.push(time(change, address, &pods[1]).await?);
    }
    Ok([attachments, changes])
}

/// Returns the milliseconds from the start of `write` until a datagram to `address` reaches `pod`.
pub async fn time(
    write: impl Future<Output = Result<()>>,
    address: IpAddr,
    pod: &RunningPod,
) -> Result<f64> {
    let listener = Netns::from(pod).within(|| UdpSocket::bind(("0.0.0.0", SPARE_PORT)))??;
    listener.set_nonblocking(true)?;
    let start = Instant::now();
    let target = SocketAddr::new(address, PORT);
    let calling = spawn_blocking(move || Host::Client.within(|| call(target, &listener, start)));
    write.await?;
    Ok(calling.await???.as_secs_f64() * 1000.0)
}

/// Sends until a datagram arrives. Each is a new flow, because both sides keep an open flow on its
/// old pod.
fn call(target: SocketAddr, listener: &UdpSocket, start: Instant) -> Result<Duration> {
    loop {
        UdpSocket::bind("0.0.0.0:0")?.send_to(&[], target)?;
        match listener.recv(&mut []) {
            Ok(_) => return Ok(start.elapsed()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error.into()),
        }
        ensure!(start.elapsed() < LIMIT, "nothing for {target} reaches the pod");
        std::thread::sleep(INTERVAL);
    }
}
