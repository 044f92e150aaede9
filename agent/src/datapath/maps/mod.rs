//! The pinned maps as kernel objects: their names, sizes and migration, and generic access to them.

mod fill;
mod limits;
mod migration;
mod mirror;
pub mod names;
mod open;
mod untyped;
mod walk;

pub use self::fill::Fill;
pub use self::limits::Limits;
pub use self::migration::Migration;
pub use self::mirror::Mirror;
pub use self::open::{maps_dir, possible_cpus, take_map};
pub use self::untyped::UntypedMap;
pub use self::walk::{Walk, entries};
