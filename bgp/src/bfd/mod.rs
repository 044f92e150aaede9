//! Bidirectional Forwarding Detection (RFC 5880) in asynchronous mode, with no echo and no
//! authentication. The TTL check of RFC 5881 is the socket's job.

mod packet;
mod session;

pub use packet::{BfdState, ControlPacket, Diagnostic, Timers};
pub use session::{BfdSession, Config};
