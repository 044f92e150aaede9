//! What the failure detector asks its caller to send.

#[derive(Clone, Debug, PartialEq)]
pub enum Action<N> {
    Probe {
        link: u32,
        node: N,
    },
    ProbeGateway {
        link: u32,
    },
    /// Sends `incarnations` to `node`, or to every node on the link if that is `None`.
    Gossip {
        link: u32,
        node: Option<N>,
        incarnations: Vec<(N, u64)>,
    },
}
