//! Refuses Services that are too large to serve. The checks read counts, so they stay cheap however
//! large the Service is.

use lodestone_api::Reason;
use lodestone_proto::limits::{PORTS_OF_A_CLAIM, SOURCE_RANGES_OF_A_SERVICE};

use crate::cache::Cache;
use crate::cause::Cause;
use crate::object::Key;
use crate::view::ServiceView;

/// The most endpoints and ports in all of a Service's EndpointSlices. A change to one slice makes
/// the controller read them all.
const MAX_LISTED: usize = 100_000;

/// `ports` is the running total of ports among the claim's Services. A Service that passes adds to
/// it.
pub fn check(cache: &Cache, service: &ServiceView, ports: &mut usize) -> Result<(), Cause> {
    let slices = cache.workloads.slices_of(&Key::of(&service.metadata));
    let listed: usize = slices.map(|slice| slice.endpoints.len() + slice.ports.len()).sum();
    if *ports + service.ports.len() > PORTS_OF_A_CLAIM {
        let message = format!(
            "It has {} ports, and the Services that name one claim may have {PORTS_OF_A_CLAIM} in \
             all. Use fewer, or give a pod the whole address.",
            service.ports.len()
        );
        Err(Cause::new(Reason::TooManyPorts, message))
    } else if service.has_too_many_source_ranges() {
        let message = format!(
            "Its source ranges come to more than {SOURCE_RANGES_OF_A_SERVICE} networks, so no \
             client is served. List fewer, as CIDRs."
        );
        Err(Cause::new(Reason::TooManySourceRanges, message))
    } else if listed > MAX_LISTED {
        let message = format!(
            "Its EndpointSlices list more than {MAX_LISTED} endpoints and ports. Split it into \
             several Services."
        );
        Err(Cause::new(Reason::TooManyEndpoints, message))
    } else {
        *ports += service.ports.len();
        Ok(())
    }
}
