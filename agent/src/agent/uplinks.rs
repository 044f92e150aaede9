//! Choosing the uplinks, which are the links that get our programs. A link keeps them for as long
//! as it exists, so a route or an address that is gone for a moment breaks nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use lodestone_ebpf::{Mac, Notification};
use lodestone_proto::agent as wire;

use crate::datapath::{AttachedHook, Hooks, NoXdp};
use crate::host::{Host, HostLink};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum HookChoice {
    /// Native XDP where the driver has it and it is free, and TC elsewhere and beside Calico.
    Auto,
    /// The same, but XDP beside Calico too.
    Xdp,
    Tc,
}

/// How a link is to be hooked.
#[derive(PartialEq)]
struct HookRequest {
    no_xdp: Option<NoXdp>,
    tc_too: bool,
}

pub struct Uplinks {
    choice: HookChoice,
    pub needs_tc: bool,
    /// The links whose switch ports filter by source address.
    pub filtered: BTreeSet<u32>,
    has_seen_calico: bool,
    /// The links that are to be hooked again.
    retries: BTreeSet<u32>,
    selected: BTreeSet<u32>,
    routers: BTreeMap<u32, Mac>,
    attempts: BTreeMap<u32, (HookRequest, Result<AttachedHook, String>)>,
}

impl Uplinks {
    pub fn new(hooks: &Hooks, choice: HookChoice, needs_tc: bool) -> Result<Self> {
        Ok(Self {
            selected: hooks.pinned_uplinks()?,
            choice,
            needs_tc,
            filtered: BTreeSet::new(),
            has_seen_calico: false,
            retries: BTreeSet::new(),
            routers: BTreeMap::new(),
            attempts: BTreeMap::new(),
        })
    }

    /// Learns a link's router from the source MAC of a packet from another network. Returns whether
    /// the router has changed.
    pub fn learn_router(&mut self, host: &Host, packet: &Notification) -> bool {
        let (from, address) = (IpAddr::from(packet.from), IpAddr::from(packet.address));
        // A link with no address has no subnet, so a sender near the public address counts as
        // on-link.
        let is_nearby = IpNet::new(address, if address.is_ipv4() { 24 } else { 64 })
            .is_ok_and(|net| net.contains(&from));
        let is_on_link = host.links.get(&packet.link).is_none_or(|link| link.is_on_subnet_of(from));
        !is_nearby
            && !is_on_link
            && self.routers.insert(packet.link, packet.mac) != Some(packet.mac)
    }

    /// Makes the next update hook every link again, which changes nothing on a link that is intact.
    /// The kernel sends no event when another XDP program comes or goes, so only trying reveals it.
    pub fn try_again(&mut self) {
        self.retries.clone_from(&self.selected);
    }

    /// The links on which another XDP program sees each packet before we do.
    pub fn behind_foreign_xdp(&self) -> impl Iterator<Item = u32> {
        let is_behind =
            |hook: &AttachedHook| *hook == AttachedHook::Tc { why: NoXdp::ForeignProgram };
        self.hooks().filter(move |(_, hook)| is_behind(hook)).map(|(link, _)| link)
    }

    pub fn update(
        &mut self,
        hooks: &mut Hooks,
        host: &Host,
        needed: impl Fn(&HostLink) -> bool,
    ) -> Result<()> {
        let is_gone = |index: &u32| host.links.get(index).is_none_or(|link| link.master.is_some());
        for index in self.selected.extract_if(.., is_gone) {
            self.attempts.remove(&index);
            self.routers.remove(&index);
            hooks.detach(index)?;
        }
        for link in host.usable_links() {
            if !self.selected.contains(&link.index) && (!link.gateways.is_empty() || needed(link)) {
                self.selected.insert(link.index);
            }
        }

        let is_calicos =
            |link: &HostLink| link.name.starts_with("cali") || link.name.ends_with(".calico");
        self.has_seen_calico |= host.links.values().any(is_calicos);
        for link in self.selected.iter().map(|index| &host.links[index]) {
            let no_xdp = if self.choice == HookChoice::Tc {
                Some(NoXdp::TcChosen)
            } else if self.choice == HookChoice::Auto && self.has_seen_calico {
                Some(NoXdp::Calico)
            } else {
                host.carries_vlans(link.index).then_some(NoXdp::Vlans)
            };
            let has_members = host.members().any(|(_, master)| master == link.index);
            let tc_too = self.selected.len() > 1 || has_members || self.needs_tc;
            let request = HookRequest { no_xdp, tc_too };
            let earlier = self.attempts.get(&link.index);
            if self.retries.remove(&link.index) || earlier.is_none_or(|(then, _)| *then != request)
            {
                let result = hooks.attach(link, request.no_xdp.clone(), request.tc_too);
                let result = result.map_err(|error| format!("{error:#}"));
                match &result {
                    same if earlier.is_some_and(|(_, then)| then == same) => {}
                    Ok(AttachedHook::Xdp) => tracing::info!(link = link.name, "hooked in XDP"),
                    Ok(AttachedHook::Tc { why }) => {
                        tracing::info!(link = link.name, "hooked in TC: {why}")
                    }
                    Err(error) => tracing::error!(link = link.name, "{error}"),
                }
                self.attempts.insert(link.index, (request, result));
            }
        }
        Ok(())
    }

    pub fn hooks(&self) -> impl Iterator<Item = (u32, &AttachedHook)> {
        self.attempts
            .iter()
            .filter_map(|(index, (_, result))| Some((*index, result.as_ref().ok()?)))
    }

    /// The part of `host` that has hooks.
    pub fn hooked(&self, host: &Host) -> Host {
        let links: BTreeMap<_, _> = self
            .hooks()
            .map(|(index, _)| {
                (
                    index,
                    HostLink {
                        router: self.routers.get(&index).copied(),
                        filters_sources: self.filtered.contains(&index),
                        ..host.links[&index].clone()
                    },
                )
            })
            .collect();
        let neighbours = host.neighbours.iter().filter(|((link, _), _)| links.contains_key(link));
        Host {
            neighbours: neighbours.map(|(key, mac)| (*key, *mac)).collect(),
            links,
            ..Host::default()
        }
    }

    pub fn facts(&self, host: &Host) -> Vec<wire::Link> {
        let matters = |link: &&HostLink| {
            link.is_usable() && (link.has_a_network() || self.selected.contains(&link.index))
        };
        let links = host.links.values().filter(matters).map(|link| {
            let (hook, hook_reason) = match self.attempts.get(&link.index).map(|(_, result)| result)
            {
                Some(Ok(AttachedHook::Xdp)) => (wire::Hook::Xdp, String::new()),
                Some(Ok(AttachedHook::Tc { why })) => (wire::Hook::Tc, why.to_string()),
                Some(Err(why)) => (wire::Hook::None, why.clone()),
                None => (wire::Hook::None, String::new()),
            };
            wire::Link {
                name: link.name.clone(),
                mac: link.mac.to_string(),
                addresses: link.addresses.iter().map(ToString::to_string).collect(),
                gateways: link.gateways.iter().map(ToString::to_string).collect(),
                hook: hook.into(),
                hook_reason,
                filters_sources: self.filtered.contains(&link.index),
                router_mac: self.routers.get(&link.index).map(Mac::to_string).unwrap_or_default(),
            }
        });
        links.collect()
    }
}
