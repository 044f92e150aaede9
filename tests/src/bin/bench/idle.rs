//! What an agent takes while it has nothing to do.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use anyhow::Result;
use rustix::process::Pid;

use crate::report::Row;
use crate::side_by_side::{FRONT, Testbed};
use crate::usage;

/// The agent is watched for long enough that each of its timers fires.
const WATCHED: Duration = Duration::from_secs(30);

pub async fn run(testbed: &Testbed) -> Result<Vec<Row>> {
    let agent = testbed.scenario.disturb(|lab| lab.agent_process(FRONT[0])).await;
    let before = on_cpu(agent)?;
    tokio::time::sleep(WATCHED).await;
    let share = on_cpu(agent)?.saturating_sub(before).div_duration_f64(WATCHED);
    Ok(vec![
        Row::against_target("idle agent, memory", "MB", usage::megabytes(agent, "VmRSS")?, 30.0),
        Row::against_target("idle agent, CPU", "% of a core", 100.0 * share, 1.0),
        Row::against_target("idle agent, maps", "MB", maps(agent)? / 1e6, 128.0),
    ])
}

fn on_cpu(process: Pid) -> Result<Duration> {
    let threads = fs::read_dir(format!("/proc/{process}/task"))?;
    threads.map(|thread| usage::on_cpu(thread?.path().display())).sum()
}

/// Returns the bytes that the kernel accounts to the process's eBPF maps.
fn maps(process: Pid) -> Result<f64> {
    let files = fs::read_dir(format!("/proc/{process}/fdinfo"))?.flatten();
    let size = |text: String| {
        Some((usage::number(&text, "map_id")? as u32, usage::number(&text, "memlock")?))
    };
    let sizes = files.filter_map(|file| size(fs::read_to_string(file.path()).ok()?));
    Ok(sizes.collect::<BTreeMap<_, _>>().values().sum())
}
