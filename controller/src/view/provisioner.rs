//! What a class's provisioner has answered.

use std::collections::BTreeMap;

use lodestone_proto::provisioner::{PinRule, Reservation};

/// A provisioner's answers for one class. Each answer is kept if a later call fails.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProvisionerState {
    pub class_uid: Option<String>,
    pub allocates: bool,
    pub pin: Option<PinRule>,
    /// The addresses that the backend was last given.
    pub cidrs: Option<Vec<String>>,
    /// The provider's reservations, by ID. `None` means that the provider no longer has that one.
    pub reservations: BTreeMap<String, Option<Reservation>>,
    pub error: Option<ProvisionerError>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ProvisionerError {
    /// The provisioner has no socket.
    Absent,
    CannotPin,
    InvalidClass(String),
    Failed(String),
}

/// What the provider says of an address that was adopted from it.
#[derive(Clone, Copy, PartialEq)]
pub enum Adoption {
    Unknown,
    Gone,
    Held { in_use: bool },
}
