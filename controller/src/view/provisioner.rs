//! What a class's provisioner has answered.

use std::collections::BTreeMap;

use lodestone_proto::provisioner::{PinRule, Reservation};

/// A provisioner's answers for one class. Each outlasts a later call's failure.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProvisionerState {
    pub class_uid: Option<String>,
    pub allocates: bool,
    pub pin: Option<PinRule>,
    /// What the backend was last given.
    pub cidrs: Option<Vec<String>>,
    /// By ID. `None` is gone.
    pub reservations: BTreeMap<String, Option<Reservation>>,
    pub error: Option<ProvisionerError>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ProvisionerError {
    /// It has no socket.
    Absent,
    CannotPin,
    InvalidClass(String),
    Failed(String),
}

/// What the provider says of an adopted address.
#[derive(Clone, Copy, PartialEq)]
pub enum Adoption {
    Unknown,
    Gone,
    Held { in_use: bool },
}
