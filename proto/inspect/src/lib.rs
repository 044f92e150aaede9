//! What `lodestone-agent inspect` prints as JSON, for `kubectl publicip`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

/// A node's counters.
#[derive(Serialize, Deserialize, Default)]
pub struct Traffic {
    /// The counts of the addresses whose traffic this node has carried.
    pub addresses: BTreeMap<IpAddr, Counts>,
    /// Dropped packets by reason, over all addresses.
    pub drops: BTreeMap<String, u64>,
}

#[derive(Serialize, Deserialize, Clone, Copy, Default, PartialEq)]
pub struct Counts {
    pub in_packets: u64,
    pub in_bytes: u64,
    pub out_packets: u64,
    pub out_bytes: u64,
    pub dropped_packets: u64,
}

/// One translation.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Flow {
    pub protocol: String,
    pub outbound: bool,
    pub public: SocketAddr,
    pub remote: SocketAddr,
    /// The pod or, behind a gateway, the machine.
    pub private: SocketAddr,
    /// The pod as `namespace/name`, if the container runtime knows it.
    pub pod: Option<String>,
    pub state: String,
    pub idle_seconds: u32,
}

/// What a node sees of its links.
#[derive(Serialize, Deserialize, Default)]
pub struct Wire {
    /// Each link's MTU, by its name.
    pub mtu: BTreeMap<String, u32>,
    /// The MACs that answered ARP or NDP for each address.
    pub answers: BTreeMap<IpAddr, BTreeSet<String>>,
}
