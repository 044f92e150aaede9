//! The header that every message has (RFC 4271, 4.1), and length-prefixed fields.

pub const MAX_LENGTH: usize = 4096;
pub const MARKER: [u8; 16] = [0xff; 16];
pub const HEADER: usize = 19;

#[derive(Clone, Copy, PartialEq)]
pub enum MessageType {
    Open = 1,
    Update = 2,
    Notification = 3,
    Keepalive = 4,
    RouteRefresh = 5,
}

/// Takes a length of one byte, or of two if `wide`, and then that many bytes.
pub fn take_counted<'a>(bytes: &mut &'a [u8], wide: bool) -> Option<&'a [u8]> {
    let length = bytes.split_off(..1 + usize::from(wide))?;
    bytes.split_off(..length.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte)))
}
