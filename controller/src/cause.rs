//! The reason and the message of a condition or an Event.

use lodestone_api::Reason;

/// Why an object is in its state and, if that is a problem, how to fix it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cause {
    pub reason: Reason,
    pub message: String,
}

impl Cause {
    /// Messages are cut to this length. They quote users' text, and the API server refuses long
    /// ones.
    pub const MAX_BYTES: usize = 1024;

    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(Self::MAX_BYTES));
        Self { reason, message }
    }
}

pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
