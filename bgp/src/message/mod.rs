//! Messages on the wire.
//!
//! `netgauze-bgp-pkt` writes our OPENs and UPDATEs and reads the peer's capabilities. The framing
//! of what comes in is checked here, because a speaker must tolerate what that library refuses:
//! unknown codes in a NOTIFICATION, long optional parameters, and the faults of RFC 7606.

mod framing;
pub mod notification;
pub mod open;
pub mod received;
pub mod update;

use netgauze_bgp_pkt::BgpMessage;
use netgauze_iana::address_family::AddressType;
use netgauze_parse_utils::WritablePdu;

pub use self::framing::MessageType;
use self::framing::{HEADER, MARKER, MAX_LENGTH};
use crate::{IpFamily, Notification};

/// Takes one whole message off the front of `bytes`, if there is one, and returns its body.
/// A bad header is refused at once (RFC 4271, 6.1), so no more than one message is ever awaited.
pub fn next<'a>(bytes: &mut &'a [u8]) -> Result<Option<(MessageType, &'a [u8])>, Notification> {
    let Some([marker @ .., high, low, code]) = bytes.first_chunk::<HEADER>() else {
        return Ok(None);
    };
    if *marker != MARKER {
        return Err(Notification::NOT_SYNCHRONIZED);
    }
    let length = usize::from(u16::from_be_bytes([*high, *low]));
    let bad_length = || Notification::BAD_LENGTH.with(&[*high, *low]);
    let (kind, lengths) = match code {
        _ if !(HEADER..=MAX_LENGTH).contains(&length) => return Err(bad_length()),
        1 => (MessageType::Open, 29..=MAX_LENGTH),
        2 => (MessageType::Update, 23..=MAX_LENGTH),
        3 => (MessageType::Notification, HEADER..=MAX_LENGTH),
        4 => (MessageType::Keepalive, HEADER..=HEADER),
        5 => (MessageType::RouteRefresh, 23..=MAX_LENGTH),
        _ => return Err(Notification::BAD_TYPE.with(&[*code])),
    };
    if !lengths.contains(&length) {
        return Err(bad_length());
    }
    Ok(bytes.split_off(..length).map(|message| (kind, &message[HEADER..])))
}

pub fn write_keepalive(out: &mut Vec<u8>) {
    write(&BgpMessage::KeepAlive, out);
}

fn write(message: &BgpMessage, out: &mut Vec<u8>) {
    message.write(out).expect("our messages are within the length limit");
}

/// The family that a ROUTE-REFRESH asks for (RFC 2918). Others are to be ignored.
pub fn refreshed_family(body: &[u8]) -> Option<IpFamily> {
    let &[high, low, 0, safi, ..] = body else { return None };
    unicast_family([high, low], safi)
}

fn unicast_family(afi: [u8; 2], safi: u8) -> Option<IpFamily> {
    match (u16::from_be_bytes(afi), safi) {
        (1, 1) => Some(IpFamily::V4),
        (2, 1) => Some(IpFamily::V6),
        _ => None,
    }
}

fn address_type(family: IpFamily) -> AddressType {
    match family {
        IpFamily::V4 => AddressType::Ipv4Unicast,
        IpFamily::V6 => AddressType::Ipv6Unicast,
    }
}

/// Returns AS_TRANS for an AS number that does not fit in two bytes (RFC 6793).
fn two_byte_asn(asn: u32) -> u16 {
    const AS_TRANS: u16 = 23456;
    asn.try_into().unwrap_or(AS_TRANS)
}
