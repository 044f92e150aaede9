//! The netlink messages that write a [`Ruleset`] to nftables, and the parsing of its counters.

use std::net::IpAddr;

use anyhow::Result;
use netlink_packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, Nla};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Cmp, DataAttribute, ExpressionAttribute, Expressions, Hook,
    HookNumber, ListAttribute, NfTablesMessage as Message, RuleAttribute, RuleMessage,
    SetAttribute, SetElementAttribute, SetElementFlags, SetElementList, SetElementMessage,
    SetFlags, SetMessage, TableAttribute, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterProtoFamily};

use crate::expression::Rule;
use crate::ruleset::{BASE_CHAINS, Element, Ruleset, SetType};
use crate::socket::{Netfilter, request};

pub const TABLE: &str = "lodestone";
/// Keeps a list of elements within the 64 KiB that a netlink attribute holds.
const ELEMENTS_PER_MESSAGE: usize = 512;
const COUNTER_PACKETS: u16 = 2;

/// Parses the pod's address and the packet count from a rule in one of the drop chains.
pub fn counter(rule: &[RuleAttribute]) -> Option<(IpAddr, u64)> {
    let expressions = rule.iter().find_map(|attribute| match attribute {
        RuleAttribute::Expressions(expressions) => Some(expressions),
        _ => None,
    })?;
    let (mut pod, mut packets) = (None, None);
    for expression in expressions {
        let ListAttribute::Element(attributes) = expression else { continue };
        match attributes.last()? {
            ExpressionAttribute::Data(Expressions::Cmp(parts)) => {
                pod = parts.iter().find_map(address)
            }
            ExpressionAttribute::Data(Expressions::Other { attributes, .. }) => {
                let count = attributes.iter().find(|part| part.kind() == COUNTER_PACKETS)?;
                let mut bytes = vec![0; count.value_len()];
                count.emit_value(&mut bytes);
                packets = bytes.try_into().ok().map(u64::from_be_bytes);
            }
            _ => {}
        }
    }
    pod.zip(packets)
}

fn address(part: &Cmp) -> Option<IpAddr> {
    let Cmp::Data(DataAttribute::Value(bytes)) = part else { return None };
    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()
}

/// The messages that turn `old` into `new`. A set is created before the rules that name it, and
/// deleted after them.
pub fn changes(old: &Ruleset, new: &Ruleset) -> Vec<Message> {
    let (mut messages, nothing) = (Vec::new(), Default::default());
    for (id, (name, set)) in (1..).zip(&new.sets) {
        let before = old.sets.get(name).map(|old| &old.elements);
        messages.extend(before.is_none().then(|| new_set(name, set.kind, id)));
        let before = before.unwrap_or(&nothing);
        let (removed, added) = (before.difference(&set.elements), set.elements.difference(before));
        messages.extend(elements(name, removed.collect(), Message::DeleteSetElement));
        messages.extend(elements(name, added.collect(), Message::NewSetElement));
    }
    for (chain, rules) in new.chains.iter().filter(|(name, new)| old.chains.get(*name) != Some(new))
    {
        let place = vec![RuleAttribute::Table(TABLE.into()), RuleAttribute::Chain((*chain).into())];
        messages.push(Message::DeleteRule(RuleMessage { attributes: place.clone() }));
        messages.extend(rules.iter().map(|rule| new_rule(place.clone(), rule)));
    }
    let unused = old.sets.keys().filter(|name| !new.sets.contains_key(*name));
    messages.extend(unused.map(|name| Message::DeleteSet(SetMessage { attributes: set(name) })));
    messages
}

pub fn commit(socket: &Netfilter, messages: Vec<Message>) -> Result<()> {
    let Some(last) = messages.len().checked_sub(1) else { return Ok(()) };
    let subsystem = libc::NFNL_SUBSYS_NFTABLES as u16;
    let edge =
        |edge| request(NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, subsystem), edge, 0);
    let requests = messages.into_iter().enumerate().map(|(index, message)| {
        let flags = match message {
            Message::DeleteTable(_)
            | Message::DeleteRule(_)
            | Message::DeleteSet(_)
            | Message::DeleteSetElement(_) => 0,
            _ => NLM_F_CREATE | NLM_F_APPEND,
        };
        request(inet(), message, flags | if index == last { NLM_F_ACK } else { 0 })
    });
    let mut batch = vec![edge(ControlMessage::BatchBegin)];
    batch.extend(requests.chain([edge(ControlMessage::BatchEnd)]));
    socket.exchange(&batch, drop)
}

pub fn inet() -> NetfilterHeader {
    NetfilterHeader::new(NetfilterProtoFamily::Inet, 0, 0)
}

pub fn table() -> TableMessage {
    TableMessage { attributes: vec![TableAttribute::Name(TABLE.into())] }
}

/// The table is added first, so that deleting it succeeds even if it did not exist.
pub fn delete_table() -> Vec<Message> {
    vec![Message::NewTable(table()), Message::DeleteTable(table())]
}

pub fn new_chain(name: &str) -> Message {
    let mut attributes =
        vec![ChainAttribute::Table(TABLE.into()), ChainAttribute::Name(name.into())];
    if let Some((_, kind, hook, priority)) = BASE_CHAINS.into_iter().find(|base| base.0 == name) {
        let hook = vec![Hook::Number(HookNumber::Inet(hook)), Hook::Priority(priority as u32)];
        attributes.extend([ChainAttribute::Type(kind.into()), ChainAttribute::Hook(hook)]);
    }
    Message::NewChain(ChainMessage { attributes })
}

fn new_rule(mut attributes: Vec<RuleAttribute>, rule: &Rule) -> Message {
    let expressions = rule.iter().cloned().map(|(name, data)| {
        let name = ExpressionAttribute::Name(name.into());
        ListAttribute::Element(vec![name, ExpressionAttribute::Data(data)])
    });
    attributes.push(RuleAttribute::Expressions(expressions.collect()));
    Message::NewRule(RuleMessage { attributes })
}

fn set(name: &str) -> Vec<SetAttribute> {
    vec![SetAttribute::Table(TABLE.into()), SetAttribute::Name(name.into())]
}

fn new_set(name: &str, kind: SetType, id: u32) -> Message {
    // The key types are the numbers by which `nft list` knows how to print the keys.
    let (key_type, bytes) = match kind {
        SetType::Links => (20, size_of::<u32>()),
        SetType::Addresses(family) | SetType::Ranges(family) => {
            (if family.ipv6 { 8 } else { 7 }, family.address_bytes())
        }
    };
    let mut attributes = set(name);
    attributes.extend([
        SetAttribute::Id(id),
        SetAttribute::KeyType(key_type),
        SetAttribute::KeyLen(bytes as u32),
    ]);
    let has_ranges = matches!(kind, SetType::Ranges(_));
    attributes.extend(has_ranges.then_some(SetAttribute::Flags(SetFlags::Interval)));
    Message::NewSet(SetMessage { attributes })
}

pub fn elements(
    set: &str,
    elements: Vec<&Element>,
    verb: fn(SetElementMessage) -> Message,
) -> Vec<Message> {
    let key = |bytes: &Vec<u8>| SetElementAttribute::Key(DataAttribute::Value(bytes.clone()));
    let encode = |(start, end): &&Element| {
        let end = end
            .as_ref()
            .map(|end| vec![key(end), SetElementAttribute::Flags(SetElementFlags::IntervalEnd)]);
        [vec![key(start)]].into_iter().chain(end).map(ListAttribute::Element)
    };
    let message = |chunk: &[&Element]| {
        let attributes = vec![
            SetElementList::Table(TABLE.into()),
            SetElementList::Set(set.into()),
            SetElementList::Elements(chunk.iter().flat_map(encode).collect()),
        ];
        verb(SetElementMessage { attributes })
    };
    elements.chunks(ELEMENTS_PER_MESSAGE).map(message).collect()
}
