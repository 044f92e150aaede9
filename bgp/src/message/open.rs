//! OPEN, and the capabilities that matter to a speaker that only announces.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use netgauze_bgp_pkt::BgpMessage;
use netgauze_bgp_pkt::capabilities::{
    BgpCapability, ExtendedNextHopEncoding, ExtendedNextHopEncodingCapability,
    FourOctetAsCapability, GracefulRestartAddressFamily, GracefulRestartCapability,
    MultiProtocolExtensionsCapability, UnrecognizedCapability,
};
use netgauze_bgp_pkt::open::{BGP_VERSION, BgpOpenMessage, BgpOpenMessageParameter};
use netgauze_iana::address_family::{AddressFamily, AddressType};
use netgauze_parse_utils::reader::SliceReader;
use netgauze_parse_utils::traits::ParseFrom;

use super::framing::take_counted;
use super::{address_type, two_byte_asn};
use crate::{Config, IpFamily, Notification};

const CAPABILITIES: u8 = 2;
const MULTIPROTOCOL: u8 = 1;
/// The library's own type for this capability does not number the roles as RFC 9234 does.
const ROLE: u8 = 9;
const GRACEFUL_RESTART: u8 = 64;
const MAX_RESTART_SECONDS: u16 = 0xfff;

pub fn write(config: &Config, out: &mut Vec<u8>) {
    let families = config.families().into_iter().map(address_type);
    let multiprotocol = families.clone().map(MultiProtocolExtensionsCapability::new);
    let mut offer: Vec<_> = multiprotocol.map(BgpCapability::MultiProtocolExtensions).collect();
    offer.push(BgpCapability::RouteRefresh);
    offer.push(BgpCapability::FourOctetAs(FourOctetAsCapability::new(config.local_asn)));
    if config.over_ipv6 {
        let encodings = ExtendedNextHopEncodingCapability::new([ipv4_over_ipv6()]);
        offer.push(BgpCapability::ExtendedNextHopEncoding(encodings));
    }
    if let Some(role) = config.role {
        offer.push(BgpCapability::Unrecognized(UnrecognizedCapability::new(ROLE, [role as u8])));
    }
    if let Some(seconds) = config.restart_seconds {
        let kept: Vec<_> = families.map(|f| GracefulRestartAddressFamily::new(true, f)).collect();
        // Without the N bit of RFC 8538, a hold timer that expires still drops the routes.
        let seconds = seconds.min(MAX_RESTART_SECONDS);
        let restart = GracefulRestartCapability::new(config.restarted, false, seconds, kept);
        offer.push(BgpCapability::GracefulRestartCapability(restart));
    }
    let parameters = [BgpOpenMessageParameter::new_capabilities(offer)];
    let asn = two_byte_asn(config.local_asn);
    let open = BgpOpenMessage::new(asn, config.hold_seconds, config.router_id, parameters);
    super::write(&BgpMessage::Open(open), out);
}

fn ipv4_over_ipv6() -> ExtendedNextHopEncoding {
    ExtendedNextHopEncoding::new(AddressType::Ipv4Unicast, AddressFamily::IPv6)
}

/// The peer's OPEN.
pub struct Open {
    pub asn: u32,
    pub hold_seconds: u16,
    pub router_id: Ipv4Addr,
    pub families: BTreeSet<IpFamily>,
    pub four_byte_asns: bool,
    pub takes_ipv4_over_ipv6: bool,
    pub helps_restart: bool,
    /// The value of each role capability.
    pub roles: Vec<u8>,
}

impl Open {
    pub fn read(mut body: &[u8]) -> Result<Self, Notification> {
        let fixed = body.split_off(..9).ok_or(Notification::MALFORMED_OPEN)?;
        let word = |at: usize| u16::from_be_bytes([fixed[at], fixed[at + 1]]);
        if fixed[0] != BGP_VERSION {
            return Err(Notification::UNSUPPORTED_VERSION.with(&[0, BGP_VERSION]));
        }
        let mut open = Self {
            asn: word(1).into(),
            hold_seconds: word(3),
            router_id: Ipv4Addr::new(fixed[5], fixed[6], fixed[7], fixed[8]),
            families: BTreeSet::new(),
            four_byte_asns: false,
            takes_ipv4_over_ipv6: false,
            helps_restart: false,
            roles: Vec::new(),
        };
        if matches!(open.hold_seconds, 1 | 2) {
            return Err(Notification::UNACCEPTABLE_HOLD_TIME);
        }
        let capabilities = capabilities(body)?;
        let has = |code| capabilities.iter().any(|capability| capability[0] == code);
        open.helps_restart = has(GRACEFUL_RESTART);
        let roles = capabilities.iter().filter(|capability| capability[0] == ROLE);
        open.roles = roles.filter_map(|capability| capability.get(2).copied()).collect();
        open.families.extend((!has(MULTIPROTOCOL)).then_some(IpFamily::V4));
        // A capability that we cannot parse is ignored as unsupported (RFC 5492, 3).
        let read = |bytes: &&[u8]| BgpCapability::parse(&mut SliceReader::new(bytes)).ok();
        capabilities
            .iter()
            .filter_map(read)
            .for_each(|capability| open.add_capability(&capability));
        Ok(open)
    }

    fn add_capability(&mut self, capability: &BgpCapability) {
        match capability {
            BgpCapability::MultiProtocolExtensions(offer) => {
                let is_offered = |family: &IpFamily| address_type(*family) == offer.address_type();
                self.families.extend(IpFamily::BOTH.into_iter().filter(is_offered));
            }
            BgpCapability::FourOctetAs(own) => (self.asn, self.four_byte_asns) = (own.asn4(), true),
            BgpCapability::ExtendedNextHopEncoding(offer) => {
                self.takes_ipv4_over_ipv6 |= offer.encodings().contains(&ipv4_over_ipv6());
            }
            _ => {}
        }
    }
}

/// Splits the optional parameters into capabilities, each with its code and length.
fn capabilities(mut rest: &[u8]) -> Result<Vec<&[u8]>, Notification> {
    // A first parameter of type 255 means that lengths take two bytes (RFC 9072).
    let wide = matches!(rest, [1..=255, 255, ..]);
    if wide {
        rest = &rest[2..];
    }
    let parameters = take_counted(&mut rest, wide).filter(|_| rest.is_empty());
    let mut parameters = parameters.ok_or(Notification::MALFORMED_OPEN)?;
    let mut found = Vec::new();
    while let Some(kind) = parameters.split_off_first() {
        let mut list = take_counted(&mut parameters, wide).ok_or(Notification::MALFORMED_OPEN)?;
        if *kind != CAPABILITIES {
            return Err(Notification::UNSUPPORTED_PARAMETER);
        }
        while !list.is_empty() {
            let length = list.get(1).map(|length| 2 + usize::from(*length));
            let capability = length.and_then(|length| list.split_off(..length));
            found.push(capability.ok_or(Notification::MALFORMED_OPEN)?);
        }
    }
    Ok(found)
}
