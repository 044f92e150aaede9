//! Shares the nodes' eBPF tables among namespaces.
//!
//! Every address gets [`Load::RESERVED`], whatever others use. What it needs beyond that comes from
//! one pool, of which each namespace may use only its share. Room that an address has is never
//! taken away for another.

use std::collections::BTreeMap;
use std::net::IpAddr;

use lodestone_api::Reason;
use lodestone_proto::limits::{DEFAULT_MAX_ADDRESSES, Load};

use crate::cause::Cause;
use crate::collections::Relation;
use crate::settings::Settings;

pub const DEFAULT_SHARE_PERCENT: u8 = 12;
/// The key in `Shares::waiting` of the addresses that wait for the pool and not for a namespace.
const POOL: &str = "";

/// What one address takes from the pool.
#[derive(Clone, Default, PartialEq)]
pub struct PoolUsage {
    pub namespace: String,
    pub load: Load,
    /// This is `Some` if the address needs more than it got, and `Some(true)` if the pool is the
    /// tighter limit.
    pub short_of_pool: Option<bool>,
}

/// How much of the tables one address may use.
pub struct Room {
    pub load: Load,
    /// The pool has less left than the namespace's share has.
    pub is_pool_short: bool,
}

#[derive(Default)]
pub struct Shares {
    by_namespace: BTreeMap<String, Load>,
    total: Load,
    waiting: Relation<String, IpAddr>,
}

impl Shares {
    /// The room for an address of `namespace` that already draws `own` from the pool.
    pub fn room(&self, settings: &Settings, namespace: &str, own: Load) -> Room {
        let pool = Load::pool(settings.max_addresses.unwrap_or(DEFAULT_MAX_ADDRESSES));
        let percent = usize::from(settings.share_percent.unwrap_or(DEFAULT_SHARE_PERCENT));
        let used = self.by_namespace.get(namespace).copied().unwrap_or_default();
        let of_share = pool.map(|all| all * percent / 100).minus(used.minus(own));
        let left = of_share.least(pool.minus(self.total.minus(own)));
        Room { load: left.plus(Load::RESERVED), is_pool_short: left != of_share }
    }

    pub fn replace(&mut self, ip: IpAddr, old: Option<&PoolUsage>, new: Option<&PoolUsage>) {
        let changes = [(old, Load::minus as fn(_, _) -> _), (new, Load::plus)];
        for (pool_usage, change) in changes {
            let Some(PoolUsage { namespace, load, .. }) = pool_usage else { continue };
            self.total = change(self.total, *load);
            let used = change(self.by_namespace.remove(namespace).unwrap_or_default(), *load);
            self.by_namespace.extend((used != Load::default()).then(|| (namespace.clone(), used)));
        }
        let [before, after] =
            [old, new].map(|pool_usage| pool_usage.into_iter().flat_map(PoolUsage::waits_for));
        self.waiting.relink(&ip, before, after);
    }

    /// The addresses that may fit once an address of `namespace` has shrunk.
    pub fn waiting(&self, namespace: &str) -> impl Iterator<Item = IpAddr> {
        self.waiting.get(namespace).chain(self.waiting.get(POOL)).copied()
    }
}

impl PoolUsage {
    fn waits_for(&self) -> impl Iterator<Item = String> {
        let own = self.short_of_pool.map(|_| self.namespace.clone());
        own.into_iter().chain((self.short_of_pool == Some(true)).then(|| POOL.into()))
    }
}

impl Room {
    /// The cause for an address whose `what` does not fit. `outcome` says what happens to it.
    pub fn exceeded(&self, what: &str, outcome: &str) -> Cause {
        let message = match self.is_pool_short {
            true => format!(
                "The nodes' tables are too full for its {what}, so {outcome}. Use fewer, or ask an \
                 admin to raise agent.maxAddresses."
            ),
            false => format!(
                "Its {what} are past this namespace's share of the nodes' tables, so {outcome}. \
                 Use fewer in the namespace, or ask an admin to raise namespaceSharePercent."
            ),
        };
        Cause::new(Reason::ShareExceeded, message)
    }
}
