//! The CNI plugin. The reference `ptp` makes the veth and its routes, and this adds the programs.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::process::{Command, ExitCode, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::{Value, json};

use crate::datapath::Pods;

const TRY_AGAIN_LATER: u32 = 11;

pub fn run(command: &str) -> ExitCode {
    let input: Value = serde_json::from_reader(io::stdin().lock()).unwrap_or_default();
    let output = match command {
        "ADD" => add(&input),
        "DEL" => delete(&input),
        _ => ptp(&input),
    };
    match output {
        Ok(output) => print!("{output}"),
        Err(error) => {
            let (version, message) = (&input["cniVersion"], format!("{error:#}"));
            println!("{}", json!({"cniVersion": version, "code": TRY_AGAIN_LATER, "msg": message}));
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

/// Handles ADD, and returns `ptp`'s result. Like Cilium's, it lists the host's end of the veth and
/// then the pod's.
fn add(input: &Value) -> Result<String> {
    let mut pods = Pods::open()?;
    thread::spawn(skip_duplicate_detection).join().expect("it does not panic")?;
    let output = ptp(input)?;
    let result: Value = serde_json::from_str(&output)?;
    let (host, pod) = (&result["interfaces"][0], &result["interfaces"][1]);
    let ips = result["ips"].as_array().into_iter().flatten();
    let addresses = ips.map(|ip| Ok(text(ip, "address")?.parse::<IpNet>()?.addr()));
    let addresses: Vec<_> = addresses.collect::<Result<_>>()?;
    pods.add(text(host, "name")?, [mac(pod)?, mac(host)?], &addresses)?;
    Ok(output)
}

/// Turns off IPv6 duplicate address detection in the pod, which `ptp` would wait two seconds for.
/// The calling thread stays in the pod's network namespace.
fn skip_duplicate_detection() -> Result<()> {
    let netns = File::open(env::var("CNI_NETNS")?).context("cannot open CNI_NETNS")?;
    move_into_link_name_space(netns.as_fd(), Some(LinkNameSpaceType::Network))?;
    for links in ["all", "default"] {
        fs::write(format!("/proc/sys/net/ipv6/conf/{links}/accept_dad"), "0")?;
    }
    Ok(())
}

fn delete(input: &Value) -> Result<String> {
    let output = ptp(input)?;
    // After a reboot there may be no programs yet, and then no pods to forget.
    Pods::open().map_or(Ok(()), |mut pods| pods.sweep())?;
    Ok(output)
}

/// `ptp` reads the command from the environment that it inherits, and ignores the input's `type`.
fn ptp(input: &Value) -> Result<String> {
    let dirs = env::var_os("CNI_PATH").unwrap_or_default();
    let path = env::split_paths(&dirs).map(|dir| dir.join("ptp")).find(|path| path.exists());
    let mut command = Command::new(path.context("CNI_PATH has no ptp plugin")?);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    child.stdin.take().expect("it is piped").write_all(input.to_string().as_bytes())?;
    let finished = child.wait_with_output()?;
    let output = String::from_utf8(finished.stdout)?;
    ensure!(finished.status.success(), "ptp failed: {output}");
    Ok(output)
}

fn text<'a>(object: &'a Value, field: &str) -> Result<&'a str> {
    object[field].as_str().with_context(|| format!("ptp's result has no {field} in {object}"))
}

fn mac(interface: &Value) -> Result<[u8; 6]> {
    let [_, _, mac @ ..] =
        u64::from_str_radix(&text(interface, "mac")?.replace(':', ""), 16)?.to_be_bytes();
    Ok(mac)
}
