//! Builders for nftables expressions. A rule is a concatenation of them.

use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::{
    Cmp, DataAttribute, Expressions, Immediate, Lookup, Meta, MetaKey, Operator, Payload, Register,
    Verdict, VerdictAttribute,
};

/// A sequence of expressions, each with the name that the kernel knows it by.
pub type Rule = Vec<(&'static str, Expressions)>;

const REGISTER: Register = Register::Reg1;

/// From `linux/netfilter/nf_tables.h`.
const CT_DIRECTION: u32 = 1;
const CT_DST_IP: u32 = 20;
const CT_DST_IP6: u32 = 22;
const CT_REPLY: u8 = 1;
const FIB_ADDRESS_TYPE: u32 = 3;
const FIB_BY_DESTINATION: u32 = 2;
const LOOKUP_INVERTED: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub struct IpVersion {
    pub ipv6: bool,
}

impl IpVersion {
    pub const BOTH: [Self; 2] = [Self { ipv6: false }, Self { ipv6: true }];

    pub fn address_bytes(self) -> usize {
        if self.ipv6 { 16 } else { 4 }
    }

    fn number(self) -> u8 {
        (if self.ipv6 { libc::NFPROTO_IPV6 } else { libc::NFPROTO_IPV4 }) as u8
    }

    pub fn source(self) -> Rule {
        self.header(if self.ipv6 { 8 } else { 12 })
    }

    pub fn destination(self) -> Rule {
        self.header(if self.ipv6 { 24 } else { 16 })
    }

    /// Loads the address that the connection's replies are sent to.
    pub fn reply_destination(self) -> Rule {
        let (register, key, direction) = (1, 2, 3);
        let address = if self.ipv6 { CT_DST_IP6 } else { CT_DST_IP };
        let mut attributes = numbers(&[(register, REGISTER.into()), (key, address)]);
        attributes.push(DefaultNla::new(direction, vec![CT_REPLY]));
        vec![("ct", Expressions::Unknown(attributes))]
    }

    /// Binds the connection to its present source address, so that no later chain masquerades it.
    pub fn keep_source(self) -> Rule {
        let (kind, family, address) = (1, 2, 3);
        let snat = [
            (kind, libc::NFT_NAT_SNAT as u32),
            (family, self.number().into()),
            (address, REGISTER.into()),
        ];
        [self.source(), other("nat", &snat)].concat()
    }

    fn header(self, offset: u32) -> Rule {
        let address = Expressions::Payload(vec![
            Payload::DestinationRegister(REGISTER),
            Payload::Base(libc::NFT_PAYLOAD_NETWORK_HEADER as u32),
            Payload::Offset(offset),
            Payload::Len(self.address_bytes() as u32),
        ]);
        [meta(MetaKey::Nfproto), equals(&[self.number()]), vec![("payload", address)]].concat()
    }
}

pub fn meta(key: MetaKey) -> Rule {
    vec![("meta", Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(REGISTER)]))]
}

pub fn equals(bytes: &[u8]) -> Rule {
    let value = Cmp::Data(DataAttribute::Value(bytes.into()));
    let attributes = vec![Cmp::SourceRegister(REGISTER), Cmp::Op(Operator::Equal), value];
    vec![("cmp", Expressions::Cmp(attributes))]
}

pub fn is_in(set: &str) -> Rule {
    look_up(set, 0)
}

pub fn is_not_in(set: &str) -> Rule {
    look_up(set, LOOKUP_INVERTED)
}

fn look_up(set: &str, flags: u32) -> Rule {
    let attributes =
        vec![Lookup::Set(set.into()), Lookup::SourceRegister(REGISTER), Lookup::Flags(flags)];
    vec![("lookup", Expressions::Lookup(attributes))]
}

pub fn is_a_reply() -> Rule {
    let (register, key) = (1, 2);
    [other("ct", &[(register, REGISTER.into()), (key, CT_DIRECTION)]), equals(&[CT_REPLY])].concat()
}

/// Matches a unicast destination that is not one of this node's addresses.
pub fn is_for_another_host() -> Rule {
    let (register, result, flags) = (1, 2, 3);
    let fib =
        [(register, REGISTER.into()), (result, FIB_ADDRESS_TYPE), (flags, FIB_BY_DESTINATION)];
    [other("fib", &fib), equals(&u32::from(libc::RTN_UNICAST).to_ne_bytes())].concat()
}

pub fn set_priority(priority: u32) -> Rule {
    let write =
        Expressions::Meta(vec![Meta::Key(MetaKey::Priority), Meta::SourceRegister(REGISTER)]);
    let value = DataAttribute::Value(priority.to_ne_bytes().into());
    [immediate(REGISTER, value), vec![("meta", write)]].concat()
}

pub fn accept() -> Rule {
    verdict(vec![VerdictAttribute::Code(Verdict::Other(libc::NF_ACCEPT as u32))])
}

pub fn count_and_drop() -> Rule {
    let drop = verdict(vec![VerdictAttribute::Code(Verdict::Other(libc::NF_DROP as u32))]);
    [other("counter", &[]), drop].concat()
}

pub fn jump(chain: &str) -> Rule {
    verdict(vec![VerdictAttribute::Code(Verdict::Jump), VerdictAttribute::Chain(chain.into())])
}

fn verdict(attributes: Vec<VerdictAttribute>) -> Rule {
    immediate(Register::Verdict, DataAttribute::Verdict(attributes))
}

fn immediate(register: Register, data: DataAttribute) -> Rule {
    let attributes = vec![Immediate::DestinationRegister(register), Immediate::Data(data)];
    vec![("immediate", Expressions::Immediate(attributes))]
}

/// Builds an expression that the library has no type for, from its numbered attributes.
fn other(name: &'static str, attributes: &[(u16, u32)]) -> Rule {
    vec![(name, Expressions::Unknown(numbers(attributes)))]
}

fn numbers(attributes: &[(u16, u32)]) -> Vec<DefaultNla> {
    let attribute = |(kind, value): &(u16, u32)| DefaultNla::new(*kind, value.to_be_bytes().into());
    attributes.iter().map(attribute).collect()
}
