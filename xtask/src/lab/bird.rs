//! The router's side of the `bgp` fabric, and the PublicIPPeers that match it.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use super::control_plane::kubectl;
use super::daemon::Daemon;
use super::{AGENT, Family, Host, NAMESPACE, Options, Subnet};
use crate::process::{Run, wait_until};
use crate::workspace;

pub const ROUTER_ASN: u32 = 64500;
pub const NODE_ASN: u32 = 64512;

/// The nodes' BFD interval, which is slow enough for a busy machine. The router accepts down to 50
/// ms.
const BFD_INTERVAL_MILLISECONDS: u32 = 500;

fn socket() -> PathBuf {
    Host::Router.dir().join("bird.ctl")
}

/// Runs a command of `birdc` on the router. Its BGP protocols are named after the nodes.
pub fn birdc(command: &str) -> Result<String> {
    Host::Router.command("birdc").arg("-s").arg(socket()).arg(command).read()
}

fn configuration_file() -> PathBuf {
    Host::Router.dir().join("bird.conf")
}

pub(super) fn start(options: &Options) -> Result<()> {
    workspace::write(&configuration_file(), configuration(options, None))?;
    let (daemon, mut bird) = (Daemon::new(Host::Router, "bird"), Host::Router.command("bird"));
    daemon.start(bird.arg("-fc").arg(configuration_file()).arg("-s").arg(socket()))?;
    wait_until("BIRD answers", || daemon.ensure_running().map(|_| birdc("show status").is_ok()))
}

/// Makes the router ask one node for a password, or none.
pub fn set_password(password: Option<(Host, &str)>) -> Result<()> {
    configure(&Options::of_running_lab()?, password)
}

/// Lets another speaker connect from this address, until the lab is restored.
pub fn add_neighbour(name: &str, address: IpAddr) -> Result<()> {
    let more = format!(
        "protocol bgp {name} from nodes {{ neighbor {address} as {NODE_ASN}; bfd off; }}\n"
    );
    workspace::write(
        &configuration_file(),
        configuration(&Options::of_running_lab()?, None) + &more,
    )?;
    birdc("configure").map(drop)
}

fn configure(options: &Options, password: Option<(Host, &str)>) -> Result<()> {
    workspace::write(&configuration_file(), configuration(options, password))?;
    birdc("configure").map(drop)
}

fn configuration(options: &Options, password: Option<(Host, &str)>) -> String {
    let neighbour = |node: Host| {
        let address = node.address(Family::V4);
        let key = password.filter(|(guarded, _)| *guarded == node);
        let key = key.map(|(_, key)| format!("password \"{key}\";")).unwrap_or_default();
        format!("protocol bgp {node} from nodes {{ neighbor {address} as {NODE_ASN}; {key} }}\n")
    };
    let neighbours: String = options.node_hosts().map(neighbour).collect();
    let id = Host::Router.address(Family::V4);
    format!(
        r#"router id {id};
log stderr all;
protocol device {{}}
protocol kernel {{ ipv4 {{ export all; }}; merge paths on limit 32; }}
protocol kernel {{ ipv6 {{ export all; }}; merge paths on limit 32; }}
protocol bfd {{ debug {{ events }}; interface "rack*" {{ interval 50 ms; multiplier 3; }}; }}
template bgp nodes {{
    local as {ROUTER_ASN};
    passive;
    bfd on;
    error wait time 1, 1;
    debug {{ states, events, routes }};
    ipv4 {{ import all; export none; }};
    ipv6 {{ import all; export none; }};
}}
{neighbours}"#
    )
}

/// Returns the PublicIPPeer `rackN`, which selects node N.
fn peer(rack: u8) -> Value {
    json!({
        "apiVersion": "network.cozystack.io/v1alpha1",
        "kind": "PublicIPPeer",
        "metadata": {"name": format!("rack{rack}"), "labels": {"lodestone.test/rack": rack.to_string()}},
        "spec": {
            "localASN": NODE_ASN,
            "peerASN": ROUTER_ASN,
            "peerAddress": Subnet::Rack(rack).address(Host::Router, Family::V4),
            "nodeSelector": {"matchLabels": {"kubernetes.io/hostname": Host::Node(rack).to_string()}},
            "bfd": {"intervalMilliseconds": BFD_INTERVAL_MILLISECONDS},
        },
    })
}

/// Creates the peers, or puts them back as they were, and waits for every session.
pub(super) fn connect_nodes(options: &Options) -> Result<()> {
    for rack in 1..=options.nodes {
        let peer = peer(rack);
        let reset = json!([{"op": "replace", "path": "/spec", "value": peer["spec"]}]);
        let mut patch = kubectl();
        patch.args(["patch", "publicippeer", &format!("rack{rack}"), "--type=json"]);
        if patch.arg(format!("--patch={reset}")).read().is_err() {
            kubectl().args(["create", "--filename=-"]).feed(&peer.to_string())?;
        }
    }
    configure(options, None)?;
    let query =
        ["get", AGENT, "--namespace", NAMESPACE, "-ojsonpath={.status.desiredNumberScheduled}"];
    let agents: usize = kubectl().args(query).read()?.parse()?;
    wait_until("every agent has its BGP and BFD sessions", || {
        let count = |command, word| birdc(command).map(|text| text.matches(word).count());
        let sessions =
            [count("show protocols", "Established")?, count("show bfd sessions", " Up ")?];
        Ok(sessions == [agents; 2])
    })
}
