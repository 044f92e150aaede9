//! The agent's metrics. Counters are read from the maps at each scrape.

use std::fmt;
use std::net::IpAddr;

use lodestone_ebpf::DropReason;
use lodestone_proto::agent::Hook;
use lodestone_telemetry::metrics::{MetricFamily, encode_family};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use super::Status;
use crate::datapath::Fill;

impl Collector for Status {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let state = self.state().clone();
        let [mut packets, mut bytes, mut attracted, mut blocks] = [const { Vec::new() }; 4];
        for (ip, address) in &state.addresses {
            let labels =
                vec![("address", IpAddr::from(*ip).to_string()), ("claim", address.claim.clone())];
            // Only what this node has carried: most addresses never touch most nodes.
            let series = |(direction, value): (&str, u64)| {
                let labels = || [&labels[..], &[("direction", direction.into())]].concat();
                (value > 0).then(|| (labels(), value))
            };
            let traffic = self.counters.traffic(address.counters).map_err(|_| fmt::Error)?;
            let counts = [
                ("in", traffic.in_packets),
                ("out", traffic.out_packets),
                ("steered", traffic.steered_packets),
                ("dropped", traffic.dropped_packets),
            ];
            packets.extend(counts.into_iter().filter_map(series));
            bytes.extend(
                [("in", traffic.in_bytes), ("out", traffic.out_bytes)]
                    .into_iter()
                    .filter_map(series),
            );
            blocks.extend((address.blocks > 0).then(|| (labels.clone(), address.blocks.into())));
            attracted.extend(address.attraction.link().map(|_| (labels, 1)));
        }
        let drops = DropReason::ALL.iter().map(|reason| {
            let count = self.counters.drops(*reason).map_err(|_| fmt::Error)?;
            Ok((
                vec![("reason", reason.label().into())],
                count + state.drops.get(reason.label()).unwrap_or(&0),
            ))
        });
        let drops = drops.collect::<Result<_, fmt::Error>>()?;
        let hooks = state.facts.links.iter().filter_map(|link| {
            let hook = match link.hook() {
                Hook::Xdp => "xdp",
                Hook::Tc => "tc",
                Hook::None => return None,
            };
            Some((vec![("link", link.name.clone()), ("hook", hook.into())], 1))
        });

        let single = |value: u64| vec![(Vec::new(), value)];
        let by_map = |value: fn(&Fill) -> u32| {
            let series = |fill: &Fill| (vec![("map", fill.map.into())], value(fill).into());
            state.maps.values().map(series).collect()
        };
        let (counter, gauge) = (MetricType::Counter, MetricType::Gauge);
        let families: [MetricFamily; _] = [
            ("packets", counter, "Packets of a public address", packets),
            ("bytes", counter, "Bytes of a public address, from the IP header on", bytes),
            ("drops", counter, "Packets dropped", drops),
            ("attracted", gauge, "Addresses that this node answers for", attracted),
            ("port_blocks", gauge, "Blocks of 256 source ports that this node has", blocks),
            ("lost_nodes", gauge, "Nodes that this one knows to be lost", single(state.lost_nodes)),
            ("unheard_nodes", gauge, "Silent nodes that are not lost", single(state.unheard_nodes)),
            ("isolated", gauge, "Whether this node is cut off", single(state.isolated.into())),
            ("hook", gauge, "What takes each uplink's packets", hooks.collect()),
            ("map_used", gauge, "What each map holds", by_map(|fill| fill.used)),
            ("map_room", gauge, "What each map has room for", by_map(|fill| fill.room)),
        ];
        families.iter().try_for_each(|family| encode_family(&mut encoder, family))
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Status").finish_non_exhaustive()
    }
}
