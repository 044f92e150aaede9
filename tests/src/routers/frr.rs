//! FRR.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::Value;
use xtask::process::{Run, command, wait_until};

use super::{Cable, Daemon, LearnedRoute, Neighbour, RUN, Table, line_if};

pub fn start(cable: &Cable, file: &str, port: u16) -> Result<Vec<Daemon>> {
    let directory = format!("{RUN}/frr");
    command("rm").args(["-rf", &directory]).read()?;
    command("install").args(["--directory", "--owner=frr", "--group=frr", &directory]).read()?;
    let port = format!("--bgp_port={port}");
    let mut daemons = Vec::new();
    for (name, option) in [("zebra", None), ("bfdd", None), ("bgpd", Some(port))] {
        let mut daemon = cable.on_router(&format!("/usr/lib/frr/{name}"));
        daemon.args(["--config_file=/dev/null", "--log=stdout", "--vty_port=0"]).args(option);
        daemons.push(super::start(name, &mut daemon)?);
        let socket = format!("{directory}/{name}.vty");
        wait_until(&format!("{name} listens"), || Ok(Path::new(&socket).exists()))?;
    }
    cable.on_router("vtysh").args(["--inputfile", file]).read()?;
    Ok(daemons)
}

pub fn configuration(neighbour: &Neighbour) -> String {
    let Neighbour { node_asn, router_asn, .. } = neighbour;
    let (node, kind) =
        if neighbour.is_unnumbered() { ("wire", "interface") } else { (neighbour.address, "") };
    let password = neighbour.password.map(|key| format!("password {key}")).unwrap_or_default();
    let role = neighbour.role.map(|role| format!("local-role {role} strict-mode"));
    let options = [
        &format!("{kind} remote-as {node_asn}"),
        "passive",
        &password,
        &role.unwrap_or_default(),
        line_if(neighbour.multihop, "ebgp-multihop"),
        line_if(neighbour.bfd, "bfd"),
        line_if(neighbour.is_ipv6(), "capability extended-nexthop"),
    ];
    let options = options.iter().filter(|option| !option.is_empty());
    let options: String = options.map(|option| format!("neighbor {node} {option}\n")).collect();
    format!(
        "router bgp {router_asn}
         bgp router-id 192.0.2.1
         no bgp ebgp-requires-policy
         bgp log-neighbor-changes
         {options}
         address-family ipv6 unicast
         neighbor {node} activate\n"
    )
}

fn ask(cable: &Cable, question: &str) -> Result<Value> {
    let answer = cable.on_router("vtysh").args(["-c", &format!("{question} json")]).read()?;
    Ok(serde_json::from_str(&answer)?)
}

pub fn table(cable: &Cable) -> Result<Table> {
    let mut table = Table::new();
    for family in ["ipv4", "ipv6"] {
        let summary = ask(cable, &format!("show bgp {family} unicast"))?;
        ensure!(summary.is_object(), "FRR has no table");
        for prefix in summary["routes"].as_object().into_iter().flat_map(|routes| routes.keys()) {
            let path = &ask(cable, &format!("show bgp {family} unicast {prefix}"))?["paths"][0];
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            let communities =
                ["community", "largeCommunity"].map(|kind| text(&path[kind]["string"]));
            let route = LearnedRoute {
                next_hop: text(&path["nexthops"][0]["ip"]),
                path: text(&path["aspath"]["string"]).replace("Local", ""),
                communities: communities.join(" ").trim().into(),
                local_preference: path["locPrf"].as_u64().unwrap_or(100),
            };
            // A route whose next hop FRR cannot reach would carry no traffic, so it is left out.
            table.extend((path["valid"] == true).then(|| (prefix.clone(), route)));
        }
    }
    Ok(table)
}

pub fn bfd_failures(cable: &Cable) -> Result<Option<u64>> {
    let is_up = ask(cable, "show bfd peers")?[0]["status"] == "up";
    Ok(ask(cable, "show bfd peers counters")?[0]["session-down"].as_u64().filter(|_| is_up))
}
