//! The datapath: one body of logic for XDP and TC, IPv4 and IPv6. `docs/life-of-a-packet.md` follows
//! a packet through it.
//!
//! A module imports only those below it in this table.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`hooks`] | The entry points. Each is a list of stages |
//! | [`lb`] | Load balancing and DNAT, for packets to a public address and their replies |
//! | [`snat`] | SNAT, for pods with an outbound identity |
//! | [`conntrack`] | The flow tables |
//! | [`responders`] | Answers to ARP, NDP, BFD and liveness probes |
//! | [`forward`] | Ways off the node, or past its stack: routes, the tunnel and flow offload |
//! | [`report`] | Counters, notifications, and packets punted to the agent |
//! | [`packet`] | Reading and writing headers |
//! | [`maps`], [`kernel`], [`verifier`] | The maps, the clock, and help for the verifier |

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

#[macro_use]
mod packet;

mod conntrack;
mod forward;
mod hooks;
mod kernel;
mod lb;
mod maps;
mod report;
mod responders;
#[path = "../runtime.rs"]
mod runtime;
mod snat;
mod verifier;
