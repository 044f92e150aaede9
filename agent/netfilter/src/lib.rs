//! Lodestone's part in netfilter: keeping a CNI's masquerade off the packets of pods with an
//! identity, and dropping those that would leave where our programs cannot translate them.
//!
//! ```text
//! policy ─▶ ruleset ─▶ messages ─▶ table        nftables
//!    └───────────────────────────▶ conntrack    connections that were opened under another policy
//! ```

pub mod conntrack;
mod expression;
mod messages;
mod policy;
mod ruleset;
mod socket;
pub mod table;

pub use policy::{Addresses, Policy};
pub use socket::{Netfilter, request};
