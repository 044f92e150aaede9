//! The result of reconciling one object.

use crate::cause::Cause;
use crate::write::Write;

#[derive(Default)]
pub struct Decision {
    pub write: Option<Write>,
    /// The object's present problems. Each becomes a Warning Event when it first appears.
    pub warnings: Vec<Cause>,
    /// Advice for the object's owner. It becomes a Normal Event when it first appears.
    pub hint: Option<Cause>,
}

impl From<Option<Write>> for Decision {
    fn from(write: Option<Write>) -> Self {
        Self { write, ..Self::default() }
    }
}
