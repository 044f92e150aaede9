//! Runs the real engine against an in-memory store, where a test controls every interleaving.
//! The same behaviour is shown on a real API server by the cluster scenarios.

mod attachment;
mod backends;
mod binding;
mod cluster;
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
