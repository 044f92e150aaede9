//! NOTIFICATION: the last message of a session that does not restart gracefully.

use std::fmt;

use super::framing::{HEADER, MARKER, MAX_LENGTH, MessageType, take_counted};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notification {
    pub code: u8,
    pub subcode: u8,
    pub data: Vec<u8>,
}

macro_rules! known {
    ($($name:ident $code:literal $subcode:literal $text:literal,)*) => {
        impl Notification {
            $(pub const $name: Self = Self { code: $code, subcode: $subcode, data: Vec::new() };)*

            fn name(&self) -> &'static str {
                match (self.code, self.subcode) {
                    $(($code, $subcode) => $text,)*
                    (1, _) => "message header error",
                    (3, _) => "UPDATE message error",
                    (6, _) => "cease",
                    _ => "error",
                }
            }
        }
    };
}

known! {
    NOT_SYNCHRONIZED 1 1 "connection not synchronized",
    BAD_LENGTH 1 2 "bad message length",
    BAD_TYPE 1 3 "bad message type",
    MALFORMED_OPEN 2 0 "malformed OPEN",
    UNSUPPORTED_VERSION 2 1 "unsupported version",
    BAD_PEER_AS 2 2 "bad peer AS",
    BAD_IDENTIFIER 2 3 "bad BGP identifier",
    UNSUPPORTED_PARAMETER 2 4 "unsupported optional parameter",
    UNACCEPTABLE_HOLD_TIME 2 6 "unacceptable hold time",
    UNSUPPORTED_CAPABILITY 2 7 "unsupported capability",
    ROLE_MISMATCH 2 11 "role mismatch",
    MALFORMED_ATTRIBUTES 3 1 "malformed attribute list",
    UNRECOGNIZED_ATTRIBUTE 3 2 "unrecognized well-known attribute",
    BAD_OPTIONAL_ATTRIBUTE 3 9 "optional attribute error",
    INVALID_NETWORK 3 10 "invalid network field",
    HOLD_TIMER_EXPIRED 4 0 "hold timer expired",
    UNEXPECTED_IN_OPEN_SENT 5 1 "unexpected message in OpenSent",
    UNEXPECTED_IN_OPEN_CONFIRM 5 2 "unexpected message in OpenConfirm",
    UNEXPECTED_IN_ESTABLISHED 5 3 "unexpected message in Established",
    TOO_MANY_PREFIXES 6 1 "maximum number of prefixes reached",
    SHUTDOWN 6 2 "administrative shutdown",
    DECONFIGURED 6 3 "peer de-configured",
    RESET 6 4 "administrative reset",
    REJECTED 6 5 "connection rejected",
    RECONFIGURED 6 6 "configuration change",
    COLLISION 6 7 "connection collision",
    OUT_OF_RESOURCES 6 8 "out of resources",
    BFD_DOWN 6 10 "BFD down",
    SEND_HOLD_TIMER_EXPIRED 8 0 "send hold timer expired",
}

impl Notification {
    pub(crate) fn with(self, data: &[u8]) -> Self {
        Self { data: data[..data.len().min(MAX_LENGTH - HEADER - 2)].to_vec(), ..self }
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        (self.code, self.subcode) == (other.code, other.subcode)
    }

    /// Never fails, as a bad NOTIFICATION cannot be answered (RFC 4271, 6.4).
    pub(crate) fn read(body: &[u8]) -> Self {
        let byte = |index| body.get(index).copied().unwrap_or(0);
        Self { code: byte(0), subcode: byte(1), data: body.get(2..).unwrap_or_default().to_vec() }
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        out.extend(MARKER);
        out.extend(((HEADER + 2 + self.data.len()) as u16).to_be_bytes());
        out.extend([MessageType::Notification as u8, self.code, self.subcode]);
        out.extend(&self.data);
    }

    /// The reason that the router's operator gave (RFC 9003).
    fn shutdown_communication(&self) -> Option<&str> {
        let has_one = self.is(&Self::SHUTDOWN) || self.is(&Self::RESET);
        let text = take_counted(&mut &self.data[..], false).filter(|_| has_one)?;
        str::from_utf8(text).ok().filter(|text| !text.is_empty())
    }
}

impl fmt::Display for Notification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}/{})", self.name(), self.code, self.subcode)?;
        self.shutdown_communication().map_or(Ok(()), |text| write!(f, ": {text:?}"))
    }
}
