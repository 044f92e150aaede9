//! BGP roles (RFC 9234), by which two ASes agree on their relation and so prevent route leaks.

/// The values are those of the capability.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Provider = 0,
    RouteServer = 1,
    RouteServerClient = 2,
    Customer = 3,
    Peer = 4,
}

impl Role {
    pub fn from_code(code: u8) -> Option<Self> {
        use Role::*;
        [Provider, RouteServer, RouteServerClient, Customer, Peer].get(usize::from(code)).copied()
    }

    /// The only role that the other side may have.
    pub(crate) fn opposite(self) -> Self {
        match self {
            Self::Provider => Self::Customer,
            Self::Customer => Self::Provider,
            Self::RouteServer => Self::RouteServerClient,
            Self::RouteServerClient => Self::RouteServer,
            Self::Peer => Self::Peer,
        }
    }

    /// Whether our routes carry the Only to Customer attribute (RFC 9234, 5).
    pub(crate) fn marks_routes(self) -> bool {
        matches!(self, Self::Provider | Self::Peer | Self::RouteServer)
    }
}
