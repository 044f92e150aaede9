//! The rules that keep a CNI's masquerade off the packets of pods with an identity. They never
//! change, as our program on the pod's link picks the packets:
//!
//! ```text
//! table inet lodestone {
//!     chain label   { prerouting:  meta priority LEAVING  ct label set 126  meta priority set 0 }
//!     chain service { postrouting: ct status dnat  ct label 126  meta priority set SERVICE }
//!     chain exempt  { postrouting, ahead of srcnat: ct label 126  ct status ! dnat  snat to saddr }
//! }
//! ```

use anyhow::{Context, Result};
use lodestone_ebpf::{LEAVING_PRIORITY, SERVICE_PRIORITY};
use netlink_packet_core::{DefaultNla, NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use netlink_packet_netfilter::nftables::{
    Bitwise, ChainAttribute, ChainMessage, Cmp, DataAttribute, ExpressionAttribute, Expressions,
    Hook, HookNumber, Immediate, InetHookNumber, ListAttribute, Meta, MetaKey, NfTablesMessage,
    Operator, Payload, Register, RuleAttribute, RuleMessage, TableAttribute, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterProtoFamily};

use crate::netfilter::{Netfilter, request};

const TABLE: &str = "lodestone";
/// A bit among a connection's labels. Other software numbers its own from 0, and 127 is reserved.
pub const LABEL: [u8; 16] = (1u128 << 126).to_le_bytes();

const REGISTER: Register = Register::Reg1;
const CT_STATUS: u32 = 2;
const CT_LABELS: u32 = 13;
const STATUS_DNAT: u32 = 1 << 5;

type Rule = Vec<(&'static str, Expressions)>;

pub fn install() -> Result<()> {
    let labelled = || has_bits(CT_LABELS, &LABEL, true);
    let is_dnat = |wanted| has_bits(CT_STATUS, &STATUS_DNAT.to_ne_bytes(), wanted);
    let is_leaving = is(MetaKey::Priority, &LEAVING_PRIORITY.to_ne_bytes());
    let label = [is_leaving, vec![load(&LABEL), ct(CT_LABELS, false)], set_priority(0)].concat();
    // Each packet of the node meets this rule, so the cheaper test comes first.
    let service = [is_dnat(true), labelled(), set_priority(SERVICE_PRIORITY)].concat();
    let exempt =
        [(libc::NFPROTO_IPV4, 12, 4), (libc::NFPROTO_IPV6, 8, 16)].map(|(family, at, size)| {
            let is_family = is(MetaKey::Nfproto, &[family as u8]);
            [labelled(), is_dnat(false), is_family, snat_to_source(family as u32, at, size)]
                .concat()
        });

    let mut messages = replace_table();
    messages.push(NfTablesMessage::NewTable(table()));
    // After conntrack (-200), and on either side of where masquerade is done (100).
    messages.extend(chain("label", "filter", InetHookNumber::PreRouting, -160, vec![label]));
    messages.extend(chain("exempt", "nat", InetHookNumber::PostRouting, 50, exempt.into()));
    messages.extend(chain("service", "filter", InetHookNumber::PostRouting, 150, vec![service]));
    commit(messages)
        .context("cannot add our nftables rules; that takes nft_ct, nft_nat and conntrack labels")
}

pub fn remove() -> Result<()> {
    if are_present() {
        commit(replace_table()).context("cannot remove our nftables rules")
    } else {
        Ok(())
    }
}

pub fn are_present() -> bool {
    let get = request(inet(), NfTablesMessage::GetTable(table()), NLM_F_ACK);
    Netfilter::open().and_then(|netfilter| netfilter.exchange(&[get], drop)).is_ok()
}

/// Adding first makes it no error if there is none.
fn replace_table() -> Vec<NfTablesMessage> {
    vec![NfTablesMessage::NewTable(table()), NfTablesMessage::DeleteTable(table())]
}

fn inet() -> NetfilterHeader {
    NetfilterHeader::new(NetfilterProtoFamily::Inet, 0, 0)
}

/// As one transaction.
fn commit(messages: Vec<NfTablesMessage>) -> Result<()> {
    let subsystem = libc::NFNL_SUBSYS_NFTABLES as u16;
    let edge =
        |edge| request(NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, subsystem), edge, 0);
    let last = messages.len() - 1;
    let requests = messages.into_iter().enumerate().map(|(index, message)| {
        let flags = match message {
            NfTablesMessage::DeleteTable(_) => 0,
            _ => NLM_F_CREATE | NLM_F_APPEND,
        };
        request(inet(), message, flags | if index == last { NLM_F_ACK } else { 0 })
    });
    let mut batch = vec![edge(ControlMessage::BatchBegin)];
    batch.extend(requests.chain([edge(ControlMessage::BatchEnd)]));
    Netfilter::open()?.exchange(&batch, drop)
}

fn table() -> TableMessage {
    TableMessage { attributes: vec![TableAttribute::Name(TABLE.into())] }
}

fn chain(
    name: &str,
    kind: &str,
    hook: InetHookNumber,
    priority: i32,
    rules: Vec<Rule>,
) -> Vec<NfTablesMessage> {
    let attributes = vec![
        ChainAttribute::Table(TABLE.into()),
        ChainAttribute::Name(name.into()),
        ChainAttribute::Type(kind.into()),
        ChainAttribute::Hook(vec![
            Hook::Number(HookNumber::Inet(hook)),
            Hook::Priority(priority as u32),
        ]),
    ];
    let rules = rules.into_iter().map(|rule| {
        let element = |(name, data): (&str, _)| {
            ListAttribute::Element(vec![
                ExpressionAttribute::Name(name.into()),
                ExpressionAttribute::Data(data),
            ])
        };
        let attributes = vec![
            RuleAttribute::Table(TABLE.into()),
            RuleAttribute::Chain(name.into()),
            RuleAttribute::Expressions(rule.into_iter().map(element).collect()),
        ];
        NfTablesMessage::NewRule(RuleMessage { attributes })
    });
    [NfTablesMessage::NewChain(ChainMessage { attributes })].into_iter().chain(rules).collect()
}

fn value(bytes: &[u8]) -> DataAttribute {
    DataAttribute::Value(bytes.into())
}

fn load(bytes: &[u8]) -> (&'static str, Expressions) {
    let attributes = vec![Immediate::DestinationRegister(REGISTER), Immediate::Data(value(bytes))];
    ("immediate", Expressions::Immediate(attributes))
}

fn compare(operator: Operator, bytes: &[u8]) -> (&'static str, Expressions) {
    (
        "cmp",
        Expressions::Cmp(vec![
            Cmp::SourceRegister(REGISTER),
            Cmp::Op(operator),
            Cmp::Data(value(bytes)),
        ]),
    )
}

fn is(key: MetaKey, bytes: &[u8]) -> Rule {
    let read = Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(REGISTER)]);
    vec![("meta", read), compare(Operator::Equal, bytes)]
}

fn set_priority(priority: u32) -> Rule {
    let write =
        Expressions::Meta(vec![Meta::Key(MetaKey::Priority), Meta::SourceRegister(REGISTER)]);
    vec![load(&priority.to_ne_bytes()), ("meta", write)]
}

fn has_bits(key: u32, mask: &[u8], wanted: bool) -> Rule {
    let zero = vec![0; mask.len()];
    let and = Expressions::Bitwise(vec![
        Bitwise::SourceRegister(REGISTER),
        Bitwise::DestinationRegister(REGISTER),
        Bitwise::Length(mask.len() as u32),
        Bitwise::Mask(value(mask)),
        Bitwise::Xor(value(&zero)),
    ]);
    let operator = if wanted { Operator::NotEqual } else { Operator::Equal };
    vec![ct(key, true), ("bitwise", and), compare(operator, &zero)]
}

/// An expression that the library has no type for, from its numbered attributes.
fn other(name: &'static str, attributes: &[(u16, u32)]) -> (&'static str, Expressions) {
    let attribute = |(kind, value): &(u16, u32)| DefaultNla::new(*kind, value.to_be_bytes().into());
    (name, Expressions::Unknown(attributes.iter().map(attribute).collect()))
}

fn ct(key: u32, read: bool) -> (&'static str, Expressions) {
    let (destination, key_attribute, source) = (1, 2, 4);
    other("ct", &[(key_attribute, key), (if read { destination } else { source }, REGISTER.into())])
}

fn snat_to_source(family: u32, offset: u32, size: u32) -> Rule {
    let source = Expressions::Payload(vec![
        Payload::DestinationRegister(REGISTER),
        Payload::Base(libc::NFT_PAYLOAD_NETWORK_HEADER as u32),
        Payload::Offset(offset),
        Payload::Len(size),
    ]);
    let (kind, family_attribute, address) = (1, 2, 3);
    let snat =
        [(kind, libc::NFT_NAT_SNAT as u32), (family_attribute, family), (address, REGISTER.into())];
    vec![("payload", source), other("nat", &snat)]
}
