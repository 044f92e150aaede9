//! The kernel decides once for each connection whether to masquerade it. When a pod gains or
//! loses an identity, its open connections must be decided afresh, or a UDP flow that keeps
//! sending would never get through again.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, Nla};
use netlink_packet_netfilter::conntrack::{ConntrackAttribute, ConntrackMessage, IPTuple, Tuple};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessageInner, NetfilterProtoFamily};

use super::nftables::LABEL;
use crate::netfilter::{Netfilter, request};
use crate::programmer::Rerouted;

const CTA_LABELS: u16 = 22;

pub fn forget(pods: &[Rerouted], internal: &BTreeSet<IpNet>) {
    for (family, is_v4) in [(NetfilterProtoFamily::IPv4, true), (NetfilterProtoFamily::IPv6, false)]
    {
        if pods.iter().any(|pod| pod.pod.is_ipv4() == is_v4)
            && let Err(error) = forget_in(NetfilterHeader::new(family, 0, 0), pods, internal)
        {
            tracing::warn!("pods' open connections may stall: cannot update conntrack: {error:#}");
        }
    }
}

fn forget_in(header: NetfilterHeader, pods: &[Rerouted], internal: &BTreeSet<IpNet>) -> Result<()> {
    let (netfilter, mut stale) = (Netfilter::open()?, Vec::new());
    let dump = request(header.clone(), ConntrackMessage::Get(Vec::new()), NLM_F_DUMP);
    netfilter.exchange(&[dump], |message| {
        if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(mut attributes)) = message
            && is_stale(&attributes, pods, internal) == Some(true)
        {
            attributes.retain(|attribute| matches!(attribute, ConntrackAttribute::CtaTupleOrig(_)));
            stale.push(attributes);
        }
    })?;
    for original in stale {
        // It may have ended meanwhile.
        let _ = netfilter.exchange(
            &[request(header.clone(), ConntrackMessage::Delete(original), NLM_F_ACK)],
            drop,
        );
    }
    Ok(())
}

fn is_stale(
    attributes: &[ConntrackAttribute],
    pods: &[Rerouted],
    internal: &BTreeSet<IpNet>,
) -> Option<bool> {
    let (mut original, mut reply, mut exempted) = (None, None, false);
    for attribute in attributes {
        match attribute {
            ConntrackAttribute::CtaTupleOrig(tuple) => original = ends(tuple),
            ConntrackAttribute::CtaTupleReply(tuple) => reply = ends(tuple),
            ConntrackAttribute::Other(labels) if labels.kind() == CTA_LABELS => {
                let mut bits = vec![0; labels.value_len()];
                labels.emit_value(&mut bits);
                exempted = bits.iter().zip(LABEL).any(|(bits, ours)| bits & ours != 0);
            }
            _ => {}
        }
    }
    let ((src, dst), (answered_by, answered_to)) = (original?, reply?);
    let pod = pods.iter().find(|pod| pod.pod == src)?;
    let is_for_a_service = answered_by != dst;
    let applies = pod.scope.as_ref().is_some_and(|scope| {
        let covers = |network: &IpNet| network.contains(&dst);
        (scope.included.is_empty() || scope.included.iter().any(covers))
            && !scope.excluded.iter().chain(internal).any(covers)
    });
    Some(!is_for_a_service && if applies { answered_to != src } else { exempted })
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
