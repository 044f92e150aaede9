//! Address conflict detection: which addresses another host answers for, and which are being probed.

use std::collections::BTreeMap;
use std::net::IpAddr;

use lodestone_api::Reason;
use lodestone_proto::agent as proto;

use crate::cause::Cause;

#[derive(Default)]
pub struct Conflicts {
    /// The MAC of the other host that has each address. Only a later check clears an entry.
    pub rivals: BTreeMap<IpAddr, String>,
    pub checks: BTreeMap<IpAddr, Check>,
}

pub struct Check {
    /// What a node has been asked to do, if one could be asked.
    pub request: Option<proto::Check>,
    pub verdict: Verdict,
    pub is_outdated: bool,
}

impl Check {
    pub fn new(request: Option<proto::Check>, verdict: Verdict) -> Self {
        Self { request, verdict, is_outdated: false }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Pending,
    /// No host answered, or there is no segment on which to ask.
    Unused,
    Used,
    /// No node on the address's segment has had a running agent for a while.
    NoAgent,
}

impl Conflicts {
    pub fn verdict(&self, ip: IpAddr) -> Verdict {
        self.checks.get(&ip).map_or(Verdict::Pending, |check| check.verdict)
    }

    pub fn asked_of(&self, node: &str) -> impl Iterator<Item = IpAddr> {
        let is_its = move |check: &Check| check.request.as_ref().is_some_and(|r| r.node == node);
        self.checks.iter().filter(move |(_, check)| is_its(check)).map(|(ip, _)| *ip)
    }

    pub fn cause(&self, ip: IpAddr) -> Option<Cause> {
        let message = format!(
            "Another host, with the MAC {}, answers for {ip}. An admin must take the address off \
             that host, or stop using it here.",
            self.rivals.get(&ip)?
        );
        Some(Cause::new(Reason::Conflict, message))
    }
}
