//! Why a peer has no BGP session: a reason and a message for the peer's status.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use lodestone_bgp::Failure;
use lodestone_proto::reasons::SessionReason;

#[derive(Clone, Debug, PartialEq)]
pub struct SessionError {
    pub reason: SessionReason,
    pub message: String,
}

impl SessionError {
    pub fn new(reason: SessionReason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    /// A router silently drops a segment with a wrong signature, so a wrong password shows only as
    /// a time-out.
    pub fn connecting(error: &io::Error, to: SocketAddr, has_password: bool) -> Self {
        let (reason, advice) = match error.kind() {
            ErrorKind::ConnectionRefused => (
                SessionReason::ConnectionRefused,
                "it has no BGP on that port, or no neighbour for this node",
            ),
            ErrorKind::TimedOut if has_password => (
                SessionReason::PasswordRejected,
                "its password differs, or it has none, or a filter is in the way",
            ),
            ErrorKind::TimedOut => {
                (SessionReason::NoAnswer, "it wants a password, or a filter is in the way")
            }
            ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => {
                (SessionReason::Unreachable, "check peerAddress, and this node's routes")
            }
            ErrorKind::AddrNotAvailable => (SessionReason::NoSourceAddress, "check sourceAddress"),
            _ => (SessionReason::SocketError, "see this node's kernel log"),
        };
        Self::new(reason, format!("cannot connect to {to}: {}; {advice}", error.kind()))
    }

    pub fn closed(is_established: bool) -> Self {
        let hint = if is_established { "" } else { ": check that it has this node as a neighbour" };
        Self::new(
            SessionReason::ConnectionClosed,
            format!("the router closed the connection{hint}"),
        )
    }

    pub fn of_socket(purpose: &str) -> impl Fn(io::Error) -> Self {
        move |error| {
            Self::new(
                SessionReason::SocketError,
                format!("cannot use a socket for {purpose}: {error}"),
            )
        }
    }
}

impl From<Failure> for SessionError {
    fn from(failure: Failure) -> Self {
        let reason = match failure {
            Failure::WrongPeerAsn { .. } => SessionReason::WrongPeerAsn,
            Failure::WrongLocalAsn(_) => SessionReason::WrongLocalAsn,
            Failure::RoleMismatch | Failure::RoleRefused => SessionReason::RoleMismatch,
            Failure::NoCommonFamily => SessionReason::NoCommonFamily,
            Failure::HoldTimerExpired => SessionReason::HoldTimerExpired,
            Failure::NotReading => SessionReason::NotReading,
            Failure::Notified(_) => SessionReason::ClosedByPeer,
            Failure::BadMessage(_) => SessionReason::BadMessage,
        };
        Self::new(reason, failure.to_string())
    }
}
