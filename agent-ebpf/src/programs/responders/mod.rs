//! Packets that the programs answer by themselves, so that the answer does not wait for the agent.

pub mod bfd;
pub mod neighbour;
pub mod probe;
