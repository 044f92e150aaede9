//! Parses the controller's messages, in which addresses and networks are text.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use lodestone_cni::guard::{Requirement, Selector};
use lodestone_ebpf::{Endpoint, Ip, Mac, Port, Protocol, SourceList};
use lodestone_proto::agent as wire;
use macaddr::MacAddr6;

use super::{DesiredAddress, DesiredNode, Destinations, IdentityPod, ServiceBackend, ServicePort};
use crate::host::{Host, HostLink};

pub fn log_bad_entry(error: &anyhow::Error) {
    tracing::error!("ignoring a bad entry from the controller: {error:#}");
}

pub fn ip(text: &str) -> Result<Ip> {
    Ok(text.parse::<IpAddr>().with_context(|| format!("{text:?}"))?.into())
}

pub fn network(text: &str) -> Result<IpNet> {
    Ok(text.parse::<IpNet>().with_context(|| format!("{text:?}"))?.trunc())
}

fn port(number: u32) -> Result<Port> {
    Ok(Port::new(number.try_into().with_context(|| format!("port {number}"))?))
}

fn mac(text: &str) -> Result<Mac> {
    Ok(Mac::new(text.parse::<MacAddr6>()?.into_array()))
}

fn networks(texts: &[String]) -> Result<Vec<IpNet>> {
    texts.iter().map(|text| network(text)).collect()
}

pub fn node(node: &wire::Node) -> Result<DesiredNode> {
    let links = (1..).zip(&node.links).map(|(index, link)| {
        let link = HostLink {
            index,
            name: link.name.clone(),
            mac: mac(&link.mac)?,
            router: mac(&link.router_mac).ok(),
            up: true,
            addresses: link.addresses.iter().map(|text| text.parse()).collect::<Result<_, _>>()?,
            gateways: link.gateways.iter().map(|text| text.parse()).collect::<Result<_, _>>()?,
            ..HostLink::default()
        };
        Ok((index, link))
    });
    let host = Host { links: links.collect::<Result<_>>()?, ..Host::default() };
    let addresses = node.addresses.iter().map(|text| ip(text)).collect::<Result<_>>()?;
    Ok(DesiredNode {
        host,
        incarnation: node.incarnation,
        addresses,
        runtime: node.runtime.clone(),
    })
}

pub fn address(public: Ip, entry: wire::Address) -> Result<DesiredAddress> {
    let backend = |endpoint: wire::Endpoint| {
        let own = ip(&endpoint.ip)?;
        ensure!(own.is_v4() == public.is_v4(), "endpoint {own:?} is of the other family");
        let wire::Endpoint { node, ready, external, port: number, pod, .. } = endpoint;
        let mut endpoint = Endpoint::new(own, port(number)?);
        endpoint.is_external = external.into();
        let holder = entry.l2.as_ref().filter(|_| external).map(|l2| l2.holder.clone());
        Ok(ServiceBackend { endpoint, node: holder.unwrap_or(node), ready, pod })
    };
    let ports = entry.ports.into_iter().map(|entry| {
        Ok(ServicePort {
            protocol: Protocol(entry.protocol.try_into()?),
            port: port(entry.port)?,
            local: entry.local,
            is_delegated: entry.delegated,
            affinity_seconds: entry.affinity_seconds,
            sources: match entry.restricted {
                true => SourceList(entry.source_list.try_into()?).max(SourceList::OWN),
                false => SourceList::ANYONE,
            },
            source_ranges: networks(&entry.source_ranges)?,
            backends: entry.endpoints.into_iter().map(backend).collect::<Result<_>>()?,
        })
    });
    let grants = entry.grants.into_iter().map(|grant| {
        let blocks = grant.blocks.into_iter().map(u8::try_from).collect::<Result<_, _>>();
        Ok((grant.node, blocks.context("a port block")?))
    });
    Ok(DesiredAddress {
        claim: entry.claim,
        ports: ports.collect::<Result<_>>()?,
        l2: entry.l2,
        routed: entry.routed,
        pod: entry.pod,
        has_fast_path: entry.fast_path,
        grants: grants.collect::<Result<_>>()?,
    })
}

pub fn selectors(entry: wire::Selectors) -> (String, Vec<Selector>) {
    let requirement =
        |wire::Requirement { key, values, negated }| Requirement { key, values, negated };
    let selector = |one: wire::Selector| one.requirements.into_iter().map(requirement).collect();
    (entry.namespace, entry.selectors.into_iter().map(selector).collect())
}

/// The destination lists parsed from one update, by their text, so that pods share them.
type Lists<'a> = BTreeMap<[&'a [String]; 2], Arc<Destinations>>;

/// A pod whose entry does not parse is blocked, since leaving it out would let it leave as the
/// node.
pub fn pod<'a>(pod: &'a wire::Pod, lists: &mut Lists<'a>) -> IdentityPod {
    let mut parse = || {
        let leaves_as = pod.leaves_as.iter().map(|text| ip(text)).collect::<Result<_>>()?;
        let text @ [included, excluded] = [&pod.destinations[..], &pod.excluded_destinations];
        if !lists.contains_key(&text) && text.iter().any(|list| !list.is_empty()) {
            lists.insert(text, Destinations::new(networks(included)?, &networks(excluded)?).into());
        }
        Ok((leaves_as, lists.get(&text).cloned()))
    };
    let (leaves_as, destinations) = parse().inspect_err(log_bad_entry).unwrap_or_default();
    IdentityPod { mode: pod.mode(), leaves_as, destinations }
}
