//! How much tenants may put in the nodes' tables. The controller enforces these limits, and agents
//! size their maps by them, so that no table fills. `docs/limits.md` states them.

use std::array;

pub const DEFAULT_MAX_ADDRESSES: u32 = 32_768;

/// The most ports across all the Services that name one claim.
pub const PORTS_OF_A_CLAIM: usize = 2048;
/// The most endpoints of one address, where an endpoint counts once for each port.
pub const ENDPOINTS_OF_AN_ADDRESS: usize = 10_000;
/// Counted in networks, of which an `a-b` range may take many.
pub const SOURCE_RANGES_OF_A_SERVICE: usize = 10_000;
pub const DESTINATIONS_OF_AN_IDENTITY: usize = 2048;
pub const DESTINATIONS_OF_A_NAMESPACE: usize = 8192;

/// The entries that addresses take in the nodes' tables.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    pub ports: usize,
    /// An endpoint counts once for each port.
    pub endpoints: usize,
    pub source_ranges: usize,
}

impl Load {
    /// What each address may have, whatever others do.
    pub const RESERVED: Self = Self { ports: 4, endpoints: 8, source_ranges: 16 };

    /// What all addresses together may have beyond their reserves. A lower `max_addresses` does not
    /// shrink it.
    pub fn pool(max_addresses: u32) -> Self {
        let addresses = max_addresses.max(DEFAULT_MAX_ADDRESSES) as usize;
        Self { ports: 2, endpoints: 8, source_ranges: 8 }.map(|each| each * addresses)
    }

    /// The most that a node's tables may have to hold.
    pub fn most(max_addresses: u32) -> Self {
        Self::RESERVED.map(|each| each * max_addresses as usize).plus(Self::pool(max_addresses))
    }

    pub fn map(self, change: impl Fn(usize) -> usize) -> Self {
        self.combine(self, |each, _| change(each))
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, usize::saturating_add)
    }

    /// Subtracts each field, stopping at zero.
    pub fn minus(self, other: Self) -> Self {
        self.combine(other, usize::saturating_sub)
    }

    pub fn least(self, other: Self) -> Self {
        self.combine(other, usize::min)
    }

    fn combine(self, other: Self, with: impl Fn(usize, usize) -> usize) -> Self {
        let [own, other] =
            [self, other].map(|load| [load.ports, load.endpoints, load.source_ranges]);
        let [ports, endpoints, source_ranges] = array::from_fn(|at| with(own[at], other[at]));
        Self { ports, endpoints, source_ranges }
    }
}
