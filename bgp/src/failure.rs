//! Why a session ended.

use crate::Notification;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the router is in AS {actual}, not {expected}: correct peerASN")]
    WrongPeerAsn { expected: u32, actual: u32 },
    #[error("the router does not expect AS {0} here: correct localASN, or the router's neighbour")]
    WrongLocalAsn(u32),
    #[error(
        "the router takes no address family that this node has a next hop for: enable IPv4 or \
         IPv6 unicast there, and extended next hops if the link has no IPv4 address"
    )]
    NoCommonFamily,
    #[error("the router's BGP role does not go with this node's: correct localRole, or the router")]
    RoleMismatch,
    #[error("the router expects another BGP role: set localRole to the opposite of the router's")]
    RoleRefused,
    #[error("the router sent nothing for the whole hold time")]
    HoldTimerExpired,
    #[error("the router stopped reading")]
    NotReading,
    #[error("the router ended the session: {0}")]
    Notified(Notification),
    #[error("the router sent a bad message: {0}")]
    BadMessage(Notification),
}

impl Failure {
    /// The NOTIFICATION to send to the peer, if any.
    pub(crate) fn notification(&self) -> Option<Notification> {
        match self {
            Self::WrongPeerAsn { .. } => Some(Notification::BAD_PEER_AS),
            Self::NoCommonFamily => Some(Notification::UNSUPPORTED_CAPABILITY),
            Self::RoleMismatch => Some(Notification::ROLE_MISMATCH),
            Self::HoldTimerExpired => Some(Notification::HOLD_TIMER_EXPIRED),
            Self::NotReading => Some(Notification::SEND_HOLD_TIMER_EXPIRED),
            Self::BadMessage(notification) => Some(notification.clone()),
            Self::WrongLocalAsn(_) | Self::RoleRefused | Self::Notified(_) => None,
        }
    }
}

impl From<Notification> for Failure {
    fn from(notification: Notification) -> Self {
        Self::BadMessage(notification)
    }
}
