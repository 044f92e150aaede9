//! Runs the real engine against an in-memory store, where a test controls every interleaving. The
//! cluster scenarios in `tests/` show the same behaviour on a real API server.

mod attachment;
mod backends;
mod binding;
mod cluster;
mod conflicts;
mod delegated;
mod election;
mod failover;
mod fleet_model;
mod identities;
mod model;
mod neighbours;
mod new_nodes;
mod node_status;
mod objects;
mod one_to_one;
mod replica;
mod routing;
mod selectors;
mod service_api;
mod store;
