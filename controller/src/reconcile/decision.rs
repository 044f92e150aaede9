//! The result of reconciling one object.

use crate::cause::Cause;
use crate::write::Write;

#[derive(Default)]
pub struct Decision {
    pub write: Option<Write>,
    /// Standing problems. Each becomes a Warning Event when it first appears.
    pub warnings: Vec<Cause>,
    /// Likewise, as a Normal Event.
    pub hint: Option<Cause>,
}

impl From<Option<Write>> for Decision {
    fn from(write: Option<Write>) -> Self {
        Self { write, ..Self::default() }
    }
}
