//! CPU for a pod's outbound packet and its answer, on the pod's node.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use lodestone_tests::manifest::identity;
use lodestone_tests::{Family, Host, Netns};

use crate::frames::{arriving_at, datagram, mac};
use crate::report::Row;
use crate::side_by_side::{
    self, CASES, FAMILIES, FRONT, Measurement, Sides, Testbed, UNTIL_OFFLOADED, reflector,
};
use crate::wire::{Load, Wire};

/// The pod's source ports. To make more flows than ports, each port sends to several servers.
const PORTS: Range<u16> = 20_000..21_000;

/// A pod with an identity, and one that is masqueraded.
pub struct EgressPods {
    pods: Sides<Netns>,
    identity: Vec<IpAddr>,
}

impl EgressPods {
    pub async fn start(Testbed { scenario, class, .. }: &Testbed) -> Self {
        scenario.create(class.claim("ours")).await;
        scenario.create(identity("ours")).await;
        scenario.create(reflector("ours").on(FRONT[0])).await;
        scenario.create(reflector("masqueraded").on(FRONT[1])).await;
        let pod = async |name| Netns::from(&scenario.until_running(name).await[0]);
        let pods = [pod("ours").await, pod("masqueraded").await];
        Self { pods, identity: scenario.until_ready("ours").await }
    }

    pub async fn in_both_modes(&self, testbed: &Testbed) -> Result<Vec<Row>> {
        let mut rows = self.measure("", &CASES[..2], 1)?;
        testbed.set_fast_path(true).await;
        rows.extend(self.measure("fastPath, ", &CASES[..2], UNTIL_OFFLOADED / 2)?);
        testbed.set_fast_path(false).await;
        Ok(rows)
    }

    pub fn measure(&self, mode: &str, cases: &[(usize, u32)], repeats: u32) -> Result<Vec<Row>> {
        let row = |((size, flows), (family, family_name))| {
            side_by_side::forget_connections();
            let open = |side: usize| open_flows(FRONT[side], self.pods[side], family, size, flows);
            let (ours, source) = open(0)?;
            ensure!(self.identity.contains(&source.ip()), "the pod left as {source}");
            let loads = [ours, open(1)?.0];
            let mut wire = Wire::attach(&FRONT)?;
            wire.reflect_in(self.pods)?;
            let measurement = Measurement {
                name: format!("egress, {mode}{family_name}, {size} B, {flows} flows"),
                unit: "ns/round trip",
                baseline: "nftables masquerade",
                warm_up: repeats * flows,
                frames_per_unit: 1,
            };
            measurement.take(&mut wire, &loads)
        };
        cases.iter().flat_map(|case| FAMILIES.map(|family| (*case, family))).map(row).collect()
    }
}

/// Opens the flows, and returns a load of the servers' replies and one source that they saw.
fn open_flows(
    node: Host,
    pod: Netns,
    family: Family,
    size: usize,
    flows: u32,
) -> Result<(Load, SocketAddr)> {
    let bind = |end: SocketAddr| {
        let socket = UdpSocket::bind(end)?;
        socket.set_read_timeout(Some(Duration::from_secs(1))).map(|()| socket)
    };
    let ports = PORTS.map(|port| bind((Ipv6Addr::UNSPECIFIED, port).into()));
    let sockets = pod.within(|| ports.collect::<Result<Vec<_>, _>>())??;
    let (client, mut ends) = (Host::Client.address(family), Vec::new());
    let servers = (0..flows).step_by(PORTS.len()).map(|_| bind((client, 0).into()));
    for server in Host::Client.within(|| servers.collect::<Result<Vec<_>, _>>())?? {
        let address = server.local_addr()?;
        for socket in &sockets {
            // Retry, because the node may be waiting for another port block.
            let once = || socket.send_to(&[], address).and_then(|_| server.recv_from(&mut []));
            let call = || (1..10).fold(once(), |so_far, _| so_far.or_else(|_| once()));
            let (_, source) = call()?;
            // A request after a reply establishes the flow, so that later flows cannot evict it.
            server.send_to(&[], source)?;
            socket.recv(&mut [])?;
            call()?;
            ends.push((address, source));
        }
    }
    let source = ends[0].1;
    let frame = Box::new(move |number: u32| {
        let (server, source) = ends[number as usize % ends.len()];
        datagram(node, server, source, size)
    });
    let expected = arriving_at(mac(Host::Router), &[client], size);
    Ok((Load { nodes: vec![node], frame, expected }, source))
}
