//! Real TCP from the client to a pod on another node: CPU per gigabyte, and a request's latency.

use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::process::{Child, Stdio};
use std::time::Instant;

use anyhow::{Context, Result};
use lodestone_tests::manifest::TCP_ECHO;
use lodestone_tests::{Host, Netns, Probe};
use xtask::process::Run;

use crate::report::Row;
use crate::side_by_side::{BACK, FRONT, KUBE_PROXY, SPARE_PORT, Sides, Testbed};
use crate::usage::Clock;
use crate::wire::pass_all_in_xdp;

const BYTES: u32 = 250_000_000;
const ROUNDS: usize = 5;
const REQUESTS: u32 = 2000;

pub async fn run(testbed: &Testbed) -> Result<Vec<Row>> {
    let mut rows = measure(testbed, "XDP").await?;
    rows.push(beside_empty_programs(testbed)?);
    testbed.set_fast_path(true).await;
    rows.extend(measure(testbed, "fastPath").await?);
    testbed.set_fast_path(false).await;
    testbed.set_hook("tc").await;
    rows.extend(measure(testbed, "TC").await?);
    testbed.set_hook("auto").await;
    Ok(rows)
}

fn ends(testbed: &Testbed) -> Sides<(Netns, IpAddr)> {
    testbed.back.each_ref().map(|one| (Netns::from(&one.pod), one.addresses[0]))
}

fn beside_empty_programs(testbed: &Testbed) -> Result<Row> {
    let _attached = [pass_all_in_xdp(FRONT[1])?, pass_all_in_xdp(BACK[1])?];
    let [ours, theirs] = transfers(ends(testbed), &[], |transfer| transfer.busy_milliseconds)?;
    let baseline = "kube-proxy behind an empty XDP program";
    Ok(Row::new("bulk, XDP, to the pod".into(), "CPU ms/GB", ours, baseline, theirs))
}

async fn measure(testbed: &Testbed, mode: &str) -> Result<Vec<Row>> {
    let ends = ends(testbed);
    let mut rows = Vec::new();
    for (direction, flags) in [("to the pod", &[][..]), ("from the pod", &["--reverse"])] {
        let [ours, theirs] = transfers(ends, flags, |transfer| transfer.busy_milliseconds)?;
        let name = format!("bulk, {mode}, {direction}");
        rows.push(Row::new(name, "CPU ms/GB", ours, KUBE_PROXY, theirs));
    }

    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..2 * ROUNDS {
        for ((_, address), samples) in ends.iter().zip(&mut samples) {
            let mut connection = Probe::from(Host::Client).connect(*address, TCP_ECHO).await?;
            let start = Instant::now();
            for _ in 0..REQUESTS {
                connection.echo(64).await?;
            }
            samples.push((start.elapsed() / REQUESTS).as_secs_f64() * 1e6);
        }
    }
    let [ours, theirs] = samples;
    rows.push(Row::new(format!("bulk, {mode}, request"), "µs", ours, KUBE_PROXY, theirs));
    Ok(rows)
}

/// The cost of one transfer, scaled to a gigabyte.
pub struct Transfer {
    pub milliseconds: f64,
    /// The CPU time of the whole machine, which includes the client, the router and iperf3.
    pub busy_milliseconds: f64,
}

/// Runs iperf3 against each side in turn. `ends` has the namespace of each side's server, and the
/// address that the client connects to.
pub fn transfers(
    ends: Sides<(Netns, IpAddr)>,
    flags: &[&str],
    pick: fn(&Transfer) -> f64,
) -> Result<Sides<Vec<f64>>> {
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for ((netns, address), samples) in ends.iter().zip(&mut samples) {
            let _server = IperfServer::start(*netns)?;
            let mut client = Host::Client.command("iperf3");
            client.args([format!("--client={address}"), format!("--port={SPARE_PORT}")]);
            let (clock, start) = (Clock::start()?, Instant::now());
            client.arg(format!("--bytes={BYTES}")).args(flags).read()?;
            let [milliseconds, busy_milliseconds] = [start.elapsed(), clock.busy()?]
                .map(|time| time.as_secs_f64() * 1e12 / f64::from(BYTES));
            samples.push(pick(&Transfer { milliseconds, busy_milliseconds }));
        }
    }
    Ok(samples)
}

struct IperfServer(Child);

impl IperfServer {
    fn start(netns: Netns) -> Result<Self> {
        let mut iperf = netns.command("iperf3");
        iperf.args(["--server", "--one-off", "--forceflush", &format!("--port={SPARE_PORT}")]);
        let mut server = Self(iperf.stdout(Stdio::piped()).spawn()?);
        let mut lines = BufReader::new(server.0.stdout.as_mut().context("no output")?).lines();
        let is_up = |line: &Result<String, _>| line.as_ref().is_ok_and(|l| l.contains("listening"));
        lines.find(is_up).context("iperf3 did not start")??;
        Ok(server)
    }
}

impl Drop for IperfServer {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
