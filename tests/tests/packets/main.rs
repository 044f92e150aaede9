//! Packets through the real programs, in the kernel, with maps written by the real agent code.
//! etherparse builds each expected packet from scratch, so its checksums are computed
//! independently.

mod beside_cnis;
mod build;
mod differential;
mod endpoint_changes;
mod failover;
mod flow_tables;
mod frontend_cache;
mod identities;
mod neighbours;
mod network;
mod program_pool;
mod restarts;
mod rig;
mod routed;
mod service_api;
mod table;
mod tcp_teardown;
mod tenants;
mod translation;
