//! Keeps conntrack's entry for an offloaded TCP connection valid, though it sees few of the
//! packets.

use std::fs;

use anyhow::Result;
use lodestone_ebpf::Tuple;
use netlink_packet_core::NLM_F_ACK;
use netlink_packet_netfilter::conntrack::{
    self, ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple,
    TCPFlags,
};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessageInner, NetfilterProtoFamily};

use lodestone_netfilter::{Netfilter, request};

/// From `linux/netfilter/nf_conntrack_tcp.h`.
const BE_LIBERAL: u8 = 0x08;
const DATA_UNACKNOWLEDGED: u8 = 0x10;
const MAXACK_SET: u8 = 0x20;
const ESTABLISHED: u8 = 3;

const ESTABLISHED_TIMEOUT: &str = "/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established";

pub struct Conntrack(Netfilter);

impl Conntrack {
    pub fn open() -> Result<Self> {
        Netfilter::open().map(Self)
    }

    /// Makes conntrack accept packets outside the window that it knows, and clears the flags that
    /// would go stale.
    pub fn be_liberal(&self, flow: &Tuple) -> Result<()> {
        self.update(flow, None)
    }

    /// Restores the established time-out of a flow that has gone idle. Conntrack may have seen data
    /// but not its acknowledgement, and would then forget the connection within minutes.
    pub fn restore_timeout(&self, flow: &Tuple) -> Result<()> {
        let mut is_established = false;
        let get =
            request(header(flow), ConntrackMessage::Get(vec![original_tuple(flow)]), NLM_F_ACK);
        self.0.exchange(&[get], |message| {
            if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = message {
                is_established = attributes.iter().any(says_established);
            }
        })?;
        if !is_established {
            return Ok(());
        }
        self.update(flow, Some(fs::read_to_string(ESTABLISHED_TIMEOUT)?.trim().parse()?))
    }

    fn update(&self, flow: &Tuple, timeout: Option<u32>) -> Result<()> {
        let flags = TCPFlags::parse(&[BE_LIBERAL, BE_LIBERAL | DATA_UNACKNOWLEDGED | MAXACK_SET])?;
        let both =
            vec![ProtoInfoTCP::OriginalFlags(flags.clone()), ProtoInfoTCP::ReplyFlags(flags)];
        let mut attributes = vec![
            original_tuple(flow),
            ConntrackAttribute::CtaProtoInfo(vec![ProtoInfo::TCP(both)]),
        ];
        attributes.extend(timeout.map(ConntrackAttribute::CtaTimeout));
        self.0
            .exchange(&[request(header(flow), ConntrackMessage::New(attributes), NLM_F_ACK)], drop)
    }
}

fn says_established(attribute: &ConntrackAttribute) -> bool {
    let ConntrackAttribute::CtaProtoInfo(protocols) = attribute else { return false };
    protocols.iter().any(
        |info| matches!(info, ProtoInfo::TCP(tcp) if tcp.contains(&ProtoInfoTCP::State(ESTABLISHED))),
    )
}

fn header(flow: &Tuple) -> NetfilterHeader {
    let family =
        if flow.src.is_v4() { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 };
    NetfilterHeader::new(family, 0, 0)
}

/// The kernel finds an entry by the tuple of either direction.
fn original_tuple(flow: &Tuple) -> ConntrackAttribute {
    ConntrackAttribute::CtaTupleOrig(vec![
        conntrack::Tuple::Ip(vec![
            IPTuple::SourceAddress(flow.src.into()),
            IPTuple::DestinationAddress(flow.dst.into()),
        ]),
        conntrack::Tuple::Proto(vec![
            ProtoTuple::Protocol(conntrack::Protocol::Tcp),
            ProtoTuple::SourcePort(flow.src_port.number()),
            ProtoTuple::DestinationPort(flow.dst_port.number()),
        ]),
    ])
}
