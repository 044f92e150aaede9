//! Connection tracking, on the pod's node. A flow is two entries: the original direction and the reply.
//!
//! A flow opens in `UNCONFIRMED_FLOWS`, or in `OVERFLOW_FLOWS` if its address or namespace is opening
//! very many. Both tables evict. Once the originator has shown that it gets the replies, the flow
//! moves to `FLOWS`, which does not. When it closes it moves back, to carry its last packets. A move
//! writes before it removes, so another CPU never misses the flow.

mod open;
mod ports;
mod shares;
mod state;
mod table;

pub use self::open::{begin, note_chained, open};
pub use self::ports::random_port;
pub use self::state::update;
pub use self::table::{FlowEntry, continues, find, forget, is_alive, is_listed, make_way_for};
