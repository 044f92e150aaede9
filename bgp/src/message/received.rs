//! Checks the peer's UPDATEs. We keep none of their routes, so errors that RFC 7606 handles by a
//! withdrawal or a discard need no action. Only those that still end the session are looked for.

use netgauze_bgp_pkt::iana::PathAttributeType;

use super::framing::take_counted;
use super::unicast_family;
use crate::{IpFamily, Notification};

const OPTIONAL: u8 = 0x80;
const EXTENDED_LENGTH: u8 = 0x10;
const MP_REACH: u8 = PathAttributeType::MpReachNlri as u8;
const MP_UNREACH: u8 = PathAttributeType::MpUnreachNlri as u8;

pub fn check(mut body: &[u8]) -> Result<(), Notification> {
    let withdrawn = take_counted(&mut body, true).ok_or(Notification::MALFORMED_ATTRIBUTES)?;
    let attributes = take_counted(&mut body, true).ok_or(Notification::MALFORMED_ATTRIBUTES)?;
    check_attributes(attributes)?;
    let is_sound = are_prefixes(withdrawn, IpFamily::V4) && are_prefixes(body, IpFamily::V4);
    is_sound.then_some(()).ok_or(Notification::INVALID_NETWORK)
}

fn check_attributes(mut rest: &[u8]) -> Result<(), Notification> {
    let (mut has_reach, mut has_unreach) = (false, false);
    while let attribute @ &[flags, code, ref tail @ ..] = rest {
        rest = tail;
        let value = take_counted(&mut rest, flags & EXTENDED_LENGTH != 0);
        let attribute = &attribute[..attribute.len() - rest.len()];
        match (code, value) {
            (MP_REACH | MP_UNREACH, _) => {
                let seen = if code == MP_REACH { &mut has_reach } else { &mut has_unreach };
                if std::mem::replace(seen, true) {
                    return Err(Notification::MALFORMED_ATTRIBUTES);
                }
                let checked = value.and_then(|value| multiprotocol(value, code == MP_REACH));
                checked.ok_or_else(|| Notification::BAD_OPTIONAL_ATTRIBUTE.with(attribute))?;
            }
            // An attribute that overruns the list only withdraws the routes (section 4).
            (_, None) => break,
            _ if flags & OPTIONAL == 0 && PathAttributeType::try_from(code).is_err() => {
                return Err(Notification::UNRECOGNIZED_ATTRIBUTE.with(attribute));
            }
            _ => {}
        }
    }
    Ok(())
}

/// Returns `None` if the prefixes cannot be found or read (sections 5.3 and 7.11).
fn multiprotocol(value: &[u8], has_next_hop: bool) -> Option<()> {
    let (&[high, low, safi], mut rest) = value.split_first_chunk()?;
    let Some(family) = unicast_family([high, low], safi) else { return Some(()) };
    if has_next_hop {
        let next_hop = take_counted(&mut rest, false)?;
        matches!((family, next_hop.len()), (IpFamily::V4, 4) | (_, 16 | 32)).then_some(())?;
        let _reserved = rest.split_off_first()?;
    }
    are_prefixes(rest, family).then_some(())
}

fn are_prefixes(mut rest: &[u8], family: IpFamily) -> bool {
    let longest = if family == IpFamily::V4 { 32 } else { 128 };
    while let Some(&bits) = rest.split_off_first() {
        if bits > longest || rest.split_off(..usize::from(bits.div_ceil(8))).is_none() {
            return false;
        }
    }
    true
}
