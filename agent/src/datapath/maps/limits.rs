//! The maps' sizes. Plain hash maps and tries take memory as they fill, and the others at once.

use lodestone_ebpf::{MAX_POD_LINKS, Traffic, frontend_cache};
use lodestone_proto::limits::{DEFAULT_MAX_ADDRESSES, DESTINATIONS_OF_AN_IDENTITY, Load};

use super::names;

#[derive(Clone, Copy, Debug, PartialEq, clap::Args)]
pub struct Limits {
    /// The most public addresses in the cluster.
    #[arg(long, default_value_t = DEFAULT_MAX_ADDRESSES, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    pub max_addresses: u32,
    /// The most established flows to this node's pods.
    #[arg(long, default_value_t = 262_144, value_parser = clap::value_parser!(u32).range(1..=1 << 25))]
    pub max_flows: u32,
    /// The memory for counters that each CPU has to itself. Further addresses' counters are shared.
    #[arg(skip = 24_000_000_usize)]
    pub own_counter_bytes: usize,
    /// The room in each table that tenants fill, in place of what their limits call for.
    #[arg(skip)]
    pub entries: Option<u32>,
}

impl Limits {
    /// `counting` is the size of the existing `TRAFFIC` map, which must not shrink and lose counts.
    pub(crate) fn map_sizes(self, cpus: usize, counting: u32) -> [(&'static str, u32); 20] {
        let most = Load::most(self.max_addresses);
        let (endpoints, pods) = (most.endpoints as u32, (self.max_addresses * 2).max(1 << 16));
        // Besides a first page per port, allow for identities' pages and a page per eight
        // endpoints.
        let ports = most.ports as u32 + endpoints / 8;
        // The tries are doubled, as a new list is written before the old one is removed.
        let sources = 2 * most.source_ranges as u32;
        let destinations = 2 * MAX_POD_LINKS * DESTINATIONS_OF_AN_IDENTITY as u32;
        let [ports, endpoints, sources, destinations] =
            [ports, endpoints, sources, destinations].map(|room| self.entries.unwrap_or(room));
        let own_counters = (self.own_counter_bytes / size_of::<Traffic>() / cpus) as u32;
        [
            ("ADDRESSES", self.max_addresses + pods),
            ("TRAFFIC", own_counters.max(counting).clamp(1, self.max_addresses)),
            ("SHARED_TRAFFIC", self.max_addresses),
            ("COUNTED_FOR", self.max_addresses),
            ("FRONTENDS", ports),
            (names::FRONTEND_CACHE, self.cached_frontends()),
            (names::FRONTEND_CACHE_INDEX, self.frontend_cache_chunks()),
            (names::DAISY_CHAINS, ports),
            ("READY", endpoints),
            ("LISTED", endpoints),
            ("SOURCES", sources),
            ("DESTINATIONS", destinations),
            ("BLOCKS", (self.max_addresses / 4).max(1 << 13)),
            (names::OFFLOADED_FLOWS, self.offloaded_flows()),
            // A flow is an entry for each direction.
            ("FLOWS", self.max_flows * 2),
            (names::UNCONFIRMED_FLOWS, self.evictable_entries()),
            (names::OVERFLOW_FLOWS, self.evictable_entries()),
            ("USAGE", self.max_addresses),
            ("NAMESPACES", self.max_addresses),
            ("NAMESPACE_USAGE", self.max_addresses),
        ]
    }

    fn cached_frontends(self) -> u32 {
        self.max_addresses.clamp(1 << 6, 1 << u16::BITS)
    }

    /// The index has eight positions per cached frontend, so that few frontends collide.
    pub(crate) fn frontend_cache_chunks(self) -> u32 {
        (self.cached_frontends() * 8 / frontend_cache::CHUNK_ENTRIES).next_power_of_two()
    }

    pub(crate) fn offloaded_flows(self) -> u32 {
        self.max_flows
    }

    pub(crate) fn evictable_entries(self) -> u32 {
        (self.max_flows / 4).max(1 << 12)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn own_counters_fit_their_memory_unless_more_are_in_use() {
        let limits = Limits {
            max_addresses: 32_768,
            max_flows: 1,
            own_counter_bytes: 24_000_000,
            entries: None,
        };
        let size = |cpus, counting| {
            limits.map_sizes(cpus, counting).into_iter().find(|(name, _)| *name == "TRAFFIC")
        };
        let sizes = [size(2, 0), size(128, 0), size(128, 9000), size(128, 99_000)];
        assert_eq!(sizes.map(|size| size.unwrap().1), [32_768, 3906, 9000, 32_768]);
    }
}
