//! Data structures that know nothing of Kubernetes.

mod address_set;
mod relation;
mod update;

pub use self::address_set::AddressSet;
pub use self::relation::Relation;
pub use self::update::{changes, replace, set_member};
