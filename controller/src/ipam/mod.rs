//! Gives addresses to claims, and takes them back.

pub mod allocate;
pub mod auto_claim;
pub mod bind;
pub mod classes;
mod index;
pub mod lifecycle;
mod limits;
pub mod reclaim;

pub use self::index::AllocationIndex;
