//! The inputs that every step of planning an address reads.

use std::net::IpAddr;

use lodestone_api::{PublicIP, PublicIPClaim};

use super::index::Placements;
use crate::attachment::Selections;
use crate::cache::Cache;
use crate::fleet::Fleet;

pub struct Context<'a> {
    pub cache: &'a Cache,
    pub selections: &'a Selections,
    pub fleet: &'a Fleet,
    pub placements: &'a Placements,
    pub ip: IpAddr,
    pub public_ip: &'a PublicIP,
    pub claim: &'a PublicIPClaim,
    /// The revision in which agents will get the plan.
    pub revision: u64,
}
