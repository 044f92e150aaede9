//! BIRD.

use std::fs;

use anyhow::{Context, Result};
use xtask::process::Run;

use super::{Cable, Daemon, LearnedRoute, Neighbour, RUN, Table, line_if};

pub fn configuration(neighbour: &Neighbour) -> String {
    let Neighbour { address, node_asn, router_asn, port, .. } = neighbour;
    let password = neighbour.password.map(|key| format!("password \"{key}\";")).unwrap_or_default();
    let role = neighbour.role.map(|role| format!("local role {role}; require roles;"));
    let role = role.unwrap_or_default();
    let reach = if neighbour.multihop { "multihop;" } else { "direct; ttl security on;" };
    let bfd = line_if(neighbour.bfd, "bfd on;");
    let extended = line_if(neighbour.is_ipv6(), "extended next hop on;");
    let interface = line_if(neighbour.is_unnumbered(), "interface \"wire\";");
    let advertise = line_if(neighbour.is_unnumbered(), "protocol radv { interface \"wire\" {}; }");
    format!(
        r#"router id 192.0.2.1;
        log stderr all;
        protocol device {{}}
        protocol static {{ ipv4; route 198.18.0.0/15 blackhole; }}
        protocol bfd {{ debug {{ events }}; interface "wire" {{ interval 100 ms; multiplier 4; }}; }}
        {advertise}
        protocol bgp node {{
            local port {port} as {router_asn};
            neighbor {address} as {node_asn};
            passive; error wait time 1, 1; debug {{ states, events }};
            {reach} {interface} {password} {bfd} {role}
            ipv4 {{ import all; export all; {extended} }};
            ipv6 {{ import all; export all; }};
        }}"#
    )
}

pub fn start(cable: &Cable, file: &str) -> Result<Vec<Daemon>> {
    Ok(vec![super::start("bird", cable.on_router("bird").args(["-fc", file, "-s", &socket()]))?])
}

fn socket() -> String {
    format!("{RUN}/bird.ctl")
}

fn ask(cable: &Cable, question: &str) -> Result<String> {
    cable.on_router("birdc").args(["-s", &socket(), question]).read()
}

pub fn table(cable: &Cable) -> Result<Table> {
    let mut routes: Vec<(String, LearnedRoute)> = Vec::new();
    for line in ask(cable, "show route all where source = RTS_BGP")?.lines() {
        if let Some((prefix, _)) = line.split_once(' ').filter(|(word, _)| word.contains('/')) {
            routes.push((prefix.into(), LearnedRoute::default()));
        }
        let Some((name, value)) = line.trim().split_once(": ") else { continue };
        let route = &mut routes.last_mut().context("an attribute of no route")?.1;
        match name {
            "BGP.as_path" => route.path = value.into(),
            "BGP.next_hop" => route.next_hop = value.rsplit(' ').next().unwrap_or(value).into(),
            "BGP.local_pref" => route.local_preference = value.parse()?,
            "BGP.community" | "BGP.large_community" => {
                let listed = value.replace(", ", ":").replace(',', ":").replace(['(', ')'], "");
                route.communities = format!("{} {listed}", route.communities).trim().into();
            }
            _ => {}
        }
    }
    Ok(routes.into_iter().collect())
}

pub fn bfd_failures(cable: &Cable) -> Result<Option<u64>> {
    let is_up = ask(cable, "show bfd sessions")?.contains(" Up ");
    let log = fs::read_to_string(format!("{RUN}/bird.log"))?;
    Ok(is_up.then(|| log.matches("from Up to").count() as u64))
}
