//! Small helpers that know nothing of Lodestone.

mod backoff;
pub mod files;
mod ref_counts;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::backoff::Backoff;
pub use self::ref_counts::RefCounts;

/// Ignores poisoning, so that a panic in one thread does not spread to the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
