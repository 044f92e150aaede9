//! Keeping our nftables table as a [`Policy`] wants it, and reading what it has dropped.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use lodestone_ebpf::DropReason;
use netlink_packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, Nla};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Cmp, DataAttribute, ExpressionAttribute, Expressions, Hook,
    HookNumber, ListAttribute, NfTablesMessage as Message, RuleAttribute, RuleMessage,
    SetAttribute, SetElementAttribute, SetElementFlags, SetElementList, SetElementMessage,
    SetFlags, SetMessage, TableAttribute, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessageInner, NetfilterProtoFamily};

use crate::expression::{Family, Rule};
use crate::policy::Policy;
use crate::ruleset::{BASE_CHAINS, DROPS, Element, Kind, Ruleset, octets, pods_set};
use crate::socket::{Netfilter, request};

const TABLE: &str = "lodestone";
/// A netlink attribute holds 64 KiB.
const ELEMENTS_PER_MESSAGE: usize = 512;
const COUNTER_PACKETS: u16 = 2;

/// Packets of one pod's address that the rules have dropped.
pub struct Dropped {
    pub pod: IpAddr,
    pub reason: DropReason,
    pub packets: u64,
}

#[derive(Default)]
pub struct Table {
    /// Closing it after a change would wait for the kernel to free the old rules.
    socket: Option<Netfilter>,
    /// What the kernel has, if that is known.
    written: Option<Ruleset>,
    /// The counters as they were last read, by chain and pod.
    counts: BTreeMap<(&'static str, IpAddr), u64>,
    dropped: Vec<Dropped>,
}

impl Table {
    pub fn is_written(&self) -> bool {
        self.written.is_some()
    }

    /// In one transaction, which has only the changes if the table is known.
    pub fn write(&mut self, policy: &Policy) -> Result<()> {
        let wanted = Ruleset::of(policy);
        // A chain that is written anew counts from zero.
        self.read_rules();
        let counting = DROPS[0].label();
        let changed = self.written.take().is_some_and(|old| {
            if old.chains[counting] != wanted.chains[counting] {
                self.counts.clear();
            }
            self.with_socket(|socket| commit(socket, changes(&old, &wanted))).is_ok()
        });
        if !changed {
            self.counts.clear();
            let mut messages = delete_table();
            messages.push(Message::NewTable(table()));
            messages.extend(wanted.chains.keys().map(|name| new_chain(name)));
            messages.extend(changes(&Ruleset::default(), &wanted));
            self.with_socket(|socket| commit(socket, messages)).context(
                "cannot add our nftables rules; that takes nft_ct, nft_nat and nft_fib_inet",
            )?;
        }
        self.written = Some(wanted);
        Ok(())
    }

    /// Reads the counters, and forgets what was written if another program has changed it.
    pub fn check(&mut self) {
        let lengths = self.read_rules();
        self.written = self.written.take().filter(|written| {
            let has_its_rules = |(name, rules): (&&str, &Vec<Rule>)| {
                lengths.get(*name).copied().unwrap_or(0) == rules.len()
            };
            let has_its_pods = |family| {
                let set = pods_set(family);
                self.count_elements(&set) == written.sets[&set].elements.len()
            };
            written.chains.iter().all(has_its_rules) && Family::BOTH.into_iter().all(has_its_pods)
        });
    }

    /// Since this was last asked.
    pub fn take_dropped(&mut self) -> Vec<Dropped> {
        std::mem::take(&mut self.dropped)
    }

    /// Returns how many rules each chain has.
    fn read_rules(&mut self) -> BTreeMap<String, usize> {
        let mut lengths = BTreeMap::new();
        let all = RuleMessage { attributes: vec![RuleAttribute::Table(TABLE.into())] };
        for message in self.dump(Message::GetRule(all)) {
            let Message::NewRule(RuleMessage { attributes }) = message else { continue };
            let chain = attributes.iter().find_map(|attribute| match attribute {
                RuleAttribute::Chain(chain) => Some(chain.clone()),
                _ => None,
            });
            let reason = DROPS.into_iter().find(|reason| chain.as_deref() == Some(reason.label()));
            if let Some((reason, (pod, count))) = reason.zip(counter(&attributes)) {
                let before = self.counts.insert((reason.label(), pod), count).unwrap_or(0);
                let packets = count.saturating_sub(before);
                self.dropped.extend((packets > 0).then_some(Dropped { pod, reason, packets }));
            }
            *lengths.entry(chain.unwrap_or_default()).or_default() += 1;
        }
        lengths
    }

    fn count_elements(&mut self, set: &str) -> usize {
        let attributes = vec![SetElementList::Table(TABLE.into()), SetElementList::Set(set.into())];
        let messages = self.dump(Message::GetSetElement(SetElementMessage { attributes }));
        let attributes = messages.into_iter().flat_map(|message| match message {
            Message::NewSetElement(message) => message.attributes,
            _ => Vec::new(),
        });
        let length = |attribute| match attribute {
            SetElementList::Elements(elements) => elements.len(),
            _ => 0,
        };
        attributes.map(length).sum()
    }

    /// Empty if there is no such table.
    fn dump(&mut self, get: Message) -> Vec<Message> {
        let mut messages = Vec::new();
        let keep = |message| {
            if let NetfilterMessageInner::NfTables(message) = message {
                messages.push(message);
            }
        };
        let read =
            self.with_socket(|socket| socket.exchange(&[request(inet(), get, NLM_F_DUMP)], keep));
        read.map(|()| messages).unwrap_or_default()
    }

    /// After a failure the socket may hold further answers, so it is not used again.
    fn with_socket(&mut self, work: impl FnOnce(&Netfilter) -> Result<()>) -> Result<()> {
        let socket = self.socket.take().map_or_else(Netfilter::open, Ok)?;
        work(&socket)?;
        self.socket = Some(socket);
        Ok(())
    }
}

pub fn remove() -> Result<()> {
    let get = request(inet(), Message::GetTable(table()), NLM_F_ACK);
    if Netfilter::open().and_then(|socket| socket.exchange(&[get], drop)).is_err() {
        return Ok(());
    }
    commit(&Netfilter::open()?, delete_table()).context("cannot remove our nftables rules")
}

/// Leaves a pod's address to the CNI's masquerade again. It fails if the table does not have it.
pub fn forget_pod(ip: IpAddr) -> Result<()> {
    let set = pods_set(Family { ipv6: ip.is_ipv6() });
    let messages = elements(&set, vec![&(octets(ip), None)], Message::DeleteSetElement);
    commit(&Netfilter::open()?, messages)
}

/// The address and the packet count of a rule in one of the chains of [`DROPS`].
fn counter(rule: &[RuleAttribute]) -> Option<(IpAddr, u64)> {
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

/// Sets come before the rules that name them, and go after.
fn changes(old: &Ruleset, new: &Ruleset) -> Vec<Message> {
    let (mut messages, nothing) = (Vec::new(), Default::default());
    for (id, (name, set)) in (1..).zip(&new.sets) {
        let before = old.sets.get(name).map(|old| &old.elements);
        messages.extend(before.is_none().then(|| new_set(name, set.kind, id)));
        let before = before.unwrap_or(&nothing);
        let (gone, come) = (before.difference(&set.elements), set.elements.difference(before));
        messages.extend(elements(name, gone.collect(), Message::DeleteSetElement));
        messages.extend(elements(name, come.collect(), Message::NewSetElement));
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

fn commit(socket: &Netfilter, messages: Vec<Message>) -> Result<()> {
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

fn inet() -> NetfilterHeader {
    NetfilterHeader::new(NetfilterProtoFamily::Inet, 0, 0)
}

fn table() -> TableMessage {
    TableMessage { attributes: vec![TableAttribute::Name(TABLE.into())] }
}

/// Adding first makes it no error if there is none.
fn delete_table() -> Vec<Message> {
    vec![Message::NewTable(table()), Message::DeleteTable(table())]
}

fn new_chain(name: &str) -> Message {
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

fn new_set(name: &str, kind: Kind, id: u32) -> Message {
    // The types are those by which `nft list` prints the keys.
    let (key_type, bytes) = match kind {
        Kind::Links => (20, size_of::<u32>()),
        Kind::Addresses(family) | Kind::Ranges(family) => {
            (if family.ipv6 { 8 } else { 7 }, family.address_bytes())
        }
    };
    let mut attributes = set(name);
    attributes.extend([
        SetAttribute::Id(id),
        SetAttribute::KeyType(key_type),
        SetAttribute::KeyLen(bytes as u32),
    ]);
    let has_ranges = matches!(kind, Kind::Ranges(_));
    attributes.extend(has_ranges.then_some(SetAttribute::Flags(SetFlags::Interval)));
    Message::NewSet(SetMessage { attributes })
}

fn elements(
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
