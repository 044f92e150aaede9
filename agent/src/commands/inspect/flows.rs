//! Lists an address's translations from the flow tables.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::Result;
use lodestone_ebpf::{Endpoint, Flow, FlowRole, FlowState, Protocol, Tuple};
use lodestone_inspect as inspect;

use crate::datapath::{self, names};
use crate::plan::Sandboxes;

pub fn of(
    maps: &Path,
    address: IpAddr,
    port: Option<u16>,
    sandboxes: &Sandboxes,
) -> Result<Vec<inspect::Flow>> {
    let (now, mut opened) = (datapath::now(), BTreeMap::<Tuple, Flow>::new());
    for table in [names::OVERFLOW_FLOWS, names::UNCONFIRMED_FLOWS, "FLOWS"] {
        opened.extend(datapath::entries::<Tuple, Flow>(maps, table)?);
    }
    let idle = |flow: &Flow| {
        let reverse = opened.get(&flow.to.reversed()).map_or(flow.seen, |reverse| reverse.seen);
        flow.seen.max(reverse)
    };
    let live = || {
        opened.iter().filter(|(_, flow)| flow.role.is_original() && !flow.is_idle(idle(flow), now))
    };
    // A gateway's forwarded flow is translated twice, first to the pod's own address. This maps the
    // second flow back to the machine behind the gateway.
    let forwarded = live().filter(|(key, _)| key.zone() != 0).map(|(key, flow)| {
        (Tuple::new(flow.to.source(), flow.to.destination(), key.protocol), key.source())
    });
    let forwarded: BTreeMap<_, _> = forwarded.collect();
    let pods = sandboxes.values().map(|sandbox| &sandbox.pod);
    let pods: BTreeMap<_, _> =
        pods.flat_map(|pod| pod.addresses.iter().map(move |ip| (*ip, pod))).collect();

    let describe = |(key, flow): (&Tuple, &Flow)| {
        let outbound = flow.role == FlowRole::OUTBOUND;
        let [public, remote, pod] = match outbound {
            true => [flow.to.source(), key.destination(), key.source()],
            false => [key.destination(), key.source(), flow.to.destination()],
        };
        let public = socket(public);
        (public.ip() == address && port.is_none_or(|port| port == public.port())).then(|| {
            inspect::Flow {
                protocol: protocol(key.protocol),
                outbound,
                public,
                remote: socket(remote),
                private: socket(forwarded.get(key).copied().unwrap_or(pod)),
                pod: pods.get(&pod.ip.into()).map(|pod| format!("{}/{}", pod.namespace, pod.name)),
                state: state(flow.state).into(),
                idle_seconds: now.0.saturating_sub(idle(flow).0),
            }
        })
    };
    Ok(live().filter_map(describe).collect())
}

fn socket(endpoint: Endpoint) -> SocketAddr {
    SocketAddr::new(endpoint.ip.into(), endpoint.port.number())
}

fn protocol(protocol: Protocol) -> String {
    match protocol {
        Protocol::TCP => "TCP".into(),
        Protocol::UDP => "UDP".into(),
        Protocol::SCTP => "SCTP".into(),
        Protocol::ICMP | Protocol::ICMPV6 => "ICMP".into(),
        Protocol(number) => number.to_string(),
    }
}

fn state(state: FlowState) -> &'static str {
    match state {
        FlowState::OPENING => "Unanswered",
        FlowState::REPLIED => "Answered",
        FlowState::CLOSED => "Closed",
        _ => "Established",
    }
}
