//! Each BGP session's metrics.

use std::fmt;
use std::sync::{Arc, Mutex};

use lodestone_proto::agent::Session;
use lodestone_proto::reasons::BfdState;
use lodestone_telemetry::metrics::{Series, encode_family};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType::{Counter, Gauge};

use super::peer_state::PeerState;
use crate::util::lock;

#[derive(Clone, Default)]
pub struct SessionMetrics(Arc<Mutex<Vec<Arc<PeerState>>>>);

impl SessionMetrics {
    pub(super) fn set(&self, peers: Vec<Arc<PeerState>>) {
        *lock(&self.0) = peers;
    }
}

impl Collector for SessionMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let sessions: Vec<_> = lock(&self.0).iter().map(|peer| peer.report().0).collect();
        let each = |value: fn(&Session) -> Option<u64>| -> Vec<Series> {
            let series = |s: &Session| Some((vec![("peer", s.peer.clone())], value(s)?));
            sessions.iter().filter_map(series).collect()
        };
        let errors = sessions.iter().filter(|session| !session.reason.is_empty());
        let errors =
            errors.map(|s| (vec![("peer", s.peer.clone()), ("reason", s.reason.clone())], 1));
        let up = each(|s| Some((s.established_at != 0).into()));
        let since = each(|s| Some(s.established_at).filter(|time| *time != 0));
        let bfd = each(|s| (!s.bfd.is_empty()).then(|| (s.bfd == BfdState::Up.as_str()).into()));
        let families = [
            ("bgp_up", Gauge, "Whether the session is established", up),
            ("bgp_established_timestamp_seconds", Gauge, "When it was established", since),
            (
                "bgp_establishments",
                Counter,
                "Sessions established",
                each(|s| Some(s.establishments)),
            ),
            ("bgp_routes", Gauge, "Routes announced", each(|s| Some(s.routes.into()))),
            ("bgp_last_error", Gauge, "Why the session last failed", errors.collect()),
            ("bfd_up", Gauge, "Whether BFD is up", bfd),
        ];
        families.iter().try_for_each(|family| encode_family(&mut encoder, family))
    }
}

impl fmt::Debug for SessionMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionMetrics").finish_non_exhaustive()
    }
}
