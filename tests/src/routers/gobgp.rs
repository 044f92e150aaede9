//! GoBGP.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};
use xtask::process::Run;

use super::{Cable, Daemon, LearnedRoute, Neighbour, Table, line_if};

pub fn configuration(neighbour: &Neighbour) -> String {
    let family = |name| {
        json!({
            "config": {"afi-safi-name": name},
            "mp-graceful-restart": {"config": {"enabled": true}},
        })
    };
    let address = [neighbour.address, line_if(neighbour.is_unnumbered(), "%wire")].concat();
    let configuration = json!({
        "global": {"config": {"as": neighbour.router_asn, "router-id": "192.0.2.1", "port": neighbour.port}},
        "neighbors": [{
            "config": {
                "neighbor-address": address,
                "peer-as": neighbour.node_asn,
                "auth-password": neighbour.password.unwrap_or_default(),
            },
            "transport": {"config": {"passive-mode": true}},
            "ebgp-multihop": {"config": {"enabled": neighbour.multihop}},
            "graceful-restart": {"config": {"enabled": true}},
            "afi-safis": [family("ipv4-unicast"), family("ipv6-unicast")],
        }],
    });
    configuration.to_string()
}

pub fn start(cable: &Cable, file: &str) -> Result<Vec<Daemon>> {
    let mut daemon = cable.on_router("gobgpd");
    daemon.args(["--config-type=json", "--pprof-disable", "--config-file", file]);
    Ok(vec![super::start("gobgpd", &mut daemon)?])
}

pub fn table(cable: &Cable) -> Result<Table> {
    let mut table = Table::new();
    for family in ["ipv4", "ipv6"] {
        let answer = cable.on_router("gobgp").args(["-j", "global", "rib", "-a", family]).read()?;
        let paths: BTreeMap<String, Value> = serde_json::from_str(&answer)?;
        table.extend(paths.into_iter().map(|(prefix, paths)| (prefix, route(&paths[0]["attrs"]))));
    }
    Ok(table)
}

fn route(attributes: &Value) -> LearnedRoute {
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let of_type = |code: u8| {
        items(attributes)
            .into_iter()
            .find(|attribute| attribute["type"] == code)
            .unwrap_or_default()
    };
    let standard = items(&of_type(8)["communities"]).into_iter().filter_map(|c| c.as_u64());
    let large = items(&of_type(32)["value"]).into_iter();
    let communities: Vec<_> = (standard.map(|c| format!("{}:{}", c >> 16, c & 0xffff)))
        .chain(large.map(|c| format!("{}:{}:{}", c["ASN"], c["LocalData1"], c["LocalData2"])))
        .collect();
    let path = items(&of_type(2)["as_paths"][0]["asns"]);
    LearnedRoute {
        next_hop: [3, 14].map(of_type).iter().filter_map(|a| a["nexthop"].as_str()).collect(),
        path: path.iter().map(Value::to_string).collect::<Vec<_>>().join(" "),
        communities: communities.join(" "),
        local_preference: of_type(5)["value"].as_u64().unwrap_or(100),
    }
}
