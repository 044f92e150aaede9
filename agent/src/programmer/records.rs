//! What the programmer remembers about the addresses and pods that it has written.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::Peekable;

use ipnet::IpNet;
use lodestone_ebpf::{Ip, PublicAddress};

use crate::datapath::Steps;
use crate::plan::address::{AddressPlan, Attraction};
use crate::plan::egress_route::PublicSegment;
use crate::plan::narrowing::Narrowings;
use crate::plan::pods::PodEntries;
use crate::plan::ports::PortPlan;
use crate::util::RefCounts;

/// A public address as the maps hold it.
#[derive(Clone, Debug, PartialEq)]
pub struct Programmed {
    pub claim: String,
    pub counters: u32,
    pub(crate) attraction: Attraction,
    pub(super) segment: Option<PublicSegment>,
    /// How many of the address's port blocks this node has.
    pub blocks: u32,
}

/// The write of one address. It may be dropped at any point, since every step leaves the maps safe
/// for packets. It must be dropped when the address or anything that its plan reads has changed.
pub(super) struct AddressWrite {
    pub ip: Ip,
    /// `None` if the address is being removed.
    pub plan: Option<AddressPlan>,
    pub entry: PublicAddress,
    pub phase: Phase,
}

pub(super) enum Phase {
    Planning(PortPlan),
    Writing(Peekable<Steps>),
}

#[derive(Default)]
pub(super) struct AddressRecords {
    pub(super) programmed: BTreeMap<Ip, Programmed>,
    pub problems: BTreeMap<Ip, String>,
    pub(super) taken_over: BTreeSet<Ip>,
    /// The addresses whose entries depend on which pod has which link or address.
    pub tied_to_pods: BTreeSet<Ip>,
    /// The addresses that have an egress route or a relay.
    pub with_egress_route: BTreeSet<Ip>,
    /// The addresses with `fastPath` that have a pod on this node.
    pub with_fast_path: BTreeSet<Ip>,
    /// The addresses that the CNI serves.
    pub delegated: BTreeSet<Ip>,
    /// Each address holds a reference to the segment that it is attracted on.
    pub segments: RefCounts<PublicSegment>,
}

impl AddressRecords {
    pub fn set(&mut self, ip: Ip, programmed: Option<Programmed>) -> (Ip, Option<Programmed>) {
        if let Some(segment) = self.programmed.remove(&ip).and_then(|old| old.segment) {
            self.segments.release(&segment);
        }
        self.taken_over.remove(&ip);
        if let Some(new) = &programmed {
            new.segment.into_iter().for_each(|one| self.segments.acquire(one));
            if matches!(new.attraction, Attraction::Here { as_standby: true, .. }) {
                self.taken_over.insert(ip);
            }
            self.programmed.insert(ip, new.clone());
        }
        (ip, programmed)
    }

    pub fn set_problem(&mut self, ip: Ip, problem: Option<String>) {
        let earlier = self.problems.remove(&ip);
        if let Some(problem) = problem {
            if earlier.as_ref() != Some(&problem) {
                tracing::info!(address = ?ip, "not fully served: {problem}");
            }
            self.problems.insert(ip, problem);
        }
    }
}

#[derive(Default)]
pub(super) struct PodRecords {
    /// The [`pod_digest`](lodestone_proto::pod_digest) of the pod that has each local address.
    pub owners: BTreeMap<Ip, u64>,
    /// The write errors, by the pod's link.
    pub failures: BTreeMap<u32, String>,
    /// The last plan that was written, or `None` to force the next write.
    pub planned: Option<PodEntries>,
    /// The UIDs of the pods that are known to have lost their identity.
    pub released: BTreeSet<String>,
    pub narrowings: Narrowings,
    pub internal_networks: BTreeSet<IpNet>,
    /// The CNI's ranges that have had a pod of this node.
    pub ranges: BTreeSet<IpNet>,
}

impl PodRecords {
    pub fn retry(&mut self) {
        self.planned.take_if(|_| !self.failures.is_empty());
    }
}
