//! What the agent knows of its own condition, which its threads write and its HTTP endpoints read.

pub mod faults;
pub mod http;
mod metrics;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use lodestone_ebpf::{DropReason, Ip};
use lodestone_failover::succession::is_lost;
use lodestone_proto::agent::Facts;

use crate::datapath::{Counters, Fill};
use crate::host::Host;
use crate::liveness::View;
use crate::programmer::{Programmed, Written};
use crate::util::lock;

pub struct Status {
    counters: Counters,
    state: Mutex<StatusSnapshot>,
    last_turn: Mutex<Instant>,
}

#[derive(Clone, Default)]
struct StatusSnapshot {
    ready: bool,
    uplinks: Vec<u32>,
    /// The packets that the agent or our nftables rules have dropped, by reason.
    drops: BTreeMap<&'static str, u64>,
    lost_nodes: u64,
    unheard_nodes: u64,
    isolated: bool,
    facts: Facts,
    maps: BTreeMap<&'static str, Fill>,
    addresses: BTreeMap<Ip, Programmed>,
}

impl Status {
    pub fn new(counters: Counters) -> Self {
        Self { counters, state: Mutex::default(), last_turn: Instant::now().into() }
    }

    pub fn set_fill(&self, fill: Fill) {
        self.state().maps.insert(fill.map, fill);
    }

    pub fn full_maps(&self) -> Vec<String> {
        self.state().maps.values().filter_map(Fill::warning).collect()
    }

    pub fn record(&self, written: Written, hooked: &Host) {
        let mut state = self.state();
        state.uplinks = hooked.links.keys().copied().collect();
        for (ip, programmed) in written {
            match programmed {
                Some(programmed) => state.addresses.insert(ip, programmed),
                None => state.addresses.remove(&ip),
            };
        }
    }

    pub fn set_node(&self, facts: &Facts, view: &View, ready: bool) {
        let mut state = self.state();
        state.facts.clone_from(facts);
        state.lost_nodes =
            view.incarnations.values().filter(|incarnation| is_lost(**incarnation)).count() as u64;
        state.unheard_nodes = view.unheard.len() as u64;
        state.isolated = view.isolated;
        state.ready = ready;
    }

    /// Whether `link` is an uplink, and one of `ends` a public address.
    pub fn is_ours(&self, link: u32, ends: [IpAddr; 2]) -> bool {
        let state = self.state();
        state.uplinks.contains(&link)
            && ends.iter().any(|ip| state.addresses.contains_key(&(*ip).into()))
    }

    pub fn count_drops(&self, reason: DropReason, packets: u64) {
        *self.state().drops.entry(reason.label()).or_default() += packets;
    }

    pub fn record_turn(&self) {
        *lock(&self.last_turn) = Instant::now();
    }

    /// The loop runs every few seconds even when idle, so a minute without a turn means that it is
    /// stuck.
    pub fn is_alive(&self) -> bool {
        lock(&self.last_turn).elapsed() < Duration::from_secs(60)
    }

    pub fn is_ready(&self) -> bool {
        self.state().ready
    }

    fn state(&self) -> MutexGuard<'_, StatusSnapshot> {
        lock(&self.state)
    }
}
