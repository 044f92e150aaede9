//! Clearing stale conntrack entries. The kernel decides once per connection whether to masquerade
//! it. When a pod gains or loses an identity, its entries must go, or a UDP flow that keeps sending
//! would never get through again.

use std::net::IpAddr;

use anyhow::{Context, Result};
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use netlink_packet_netfilter::conntrack::{ConntrackAttribute, ConntrackMessage, IPTuple, Tuple};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessageInner, NetfilterProtoFamily};

use crate::policy::Policy;
use crate::socket::{Netfilter, request};

/// Removes the connections whose translation was chosen under one of `old` and is wrong under `new`.
pub fn forget(old: &[Policy], new: &Policy) -> Result<()> {
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let (netfilter, mut stale) = (Netfilter::open()?, Vec::new());
    let dump = request(header, ConntrackMessage::Get(Vec::new()), NLM_F_DUMP);
    netfilter
        .exchange(&[dump], |message| {
            if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(mut attributes)) = message
                && let Some(pod) = stale_source(&attributes, old, new)
            {
                attributes
                    .retain(|attribute| matches!(attribute, ConntrackAttribute::CtaTupleOrig(_)));
                stale.push((pod, attributes));
            }
        })
        .context("cannot read conntrack; that takes nf_conntrack_netlink")?;
    for (pod, original) in stale {
        let family =
            if pod.is_ipv4() { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 };
        let (header, delete) =
            (NetfilterHeader::new(family, 0, 0), ConntrackMessage::Delete(original));
        // The connection may have ended since the dump.
        let _ = netfilter.exchange(&[request(header, delete, NLM_F_ACK)], drop);
    }
    Ok(())
}

fn stale_source(attributes: &[ConntrackAttribute], old: &[Policy], new: &Policy) -> Option<IpAddr> {
    let (mut original, mut reply) = (None, None);
    for attribute in attributes {
        match attribute {
            ConntrackAttribute::CtaTupleOrig(tuple) => original = ends(tuple),
            ConntrackAttribute::CtaTupleReply(tuple) => reply = ends(tuple),
            _ => {}
        }
    }
    let ((pod, _), (destination, answered_to)) = (original?, reply?);
    let (applies, is_masqueraded) = (new.applies(pod, destination), answered_to != pod);
    let applied = || old.iter().any(|old| old.applies(pod, destination));
    let is_stale = if is_masqueraded { applies } else { !applies && applied() };
    is_stale.then_some(pod)
}

fn ends(tuple: &[Tuple]) -> Option<(IpAddr, IpAddr)> {
    tuple.iter().find_map(|part| match part {
        Tuple::Ip(addresses) => match addresses[..] {
            [IPTuple::SourceAddress(src), IPTuple::DestinationAddress(dst)] => Some((src, dst)),
            _ => None,
        },
        _ => None,
    })
}
