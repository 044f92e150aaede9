//! The entry points.
//!
//! | Program | Attached to | File |
//! | --- | --- | --- |
//! | `xdp_ingress`, `tc_ingress` | An uplink, for packets from the wire | [`ingress`] |
//! | `tc_egress` | An uplink, for packets to the wire | [`egress`] |
//! | `tc_from_pod`, `tc_to_pod` | The node's end of a pod's link | [`pod`] |

mod action;
mod egress;
mod ingress;
mod pod;
mod stage;
