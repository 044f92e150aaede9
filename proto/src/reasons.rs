//! The fixed words that agents send in the string fields of `agent.proto`.
//!
//! Users see these words in statuses and metrics, and other releases read them, so they never change.

macro_rules! wire_words {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub const fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word,)* }
            }
        }
    };
}

wire_words! {
    /// Why a node has no BGP session with a peer: the values of `Session.reason`.
    SessionReason {
        /// Another peer names the same router for this node.
        Duplicate = "Duplicate",
        /// No link that has the datapath leads to the router.
        NoLink = "NoLink",
        /// The node has no address that matches the peer's `sourceAddress`.
        NoSourceAddress = "NoSourceAddress",
        /// No router advertises itself on the peer's interface.
        NoRouter = "NoRouter",
        /// The node has no route to the router, or cannot resolve its MAC.
        Unreachable = "Unreachable",
        ConnectionRefused = "ConnectionRefused",
        /// The connection timed out, and the peer has no password.
        NoAnswer = "NoAnswer",
        /// The connection timed out, and the peer has a password.
        PasswordRejected = "PasswordRejected",
        SocketError = "SocketError",
        /// The router closed the connection without a NOTIFICATION.
        ConnectionClosed = "ConnectionClosed",
        /// The router ended the session with a NOTIFICATION.
        ClosedByPeer = "ClosedByPeer",
        WrongPeerAsn = "WrongPeerASN",
        WrongLocalAsn = "WrongLocalASN",
        /// The two sides' roles (RFC 9234) do not go together, or the router requires one.
        RoleMismatch = "RoleMismatch",
        /// The router takes no address family that the node has a next hop for.
        NoCommonFamily = "NoCommonFamily",
        HoldTimerExpired = "HoldTimerExpired",
        /// The router stopped reading from the connection.
        NotReading = "NotReading",
        BadMessage = "BadMessage",
        BfdDown = "BFDDown",
    }
}

wire_words! {
    /// The state of a BFD session (RFC 5880, 4.1): the values of `Session.bfd`.
    BfdState {
        AdminDown = "AdminDown",
        Down = "Down",
        Init = "Init",
        Up = "Up",
    }
}

/// Every reason that an agent can report, so that a test can check that each is documented.
pub fn all() -> impl Iterator<Item = &'static str> {
    SessionReason::ALL.iter().map(|reason| reason.as_str())
}
