//! Decides which Services, pods and EgressIdentities have each claim, and finds their endpoints.

pub mod attach;
pub mod contenders;
pub mod delegated;
pub mod eligibility;
pub mod endpoints;
mod selections;
mod sizes;
mod workload;

pub use self::attach::Attachments;
pub use self::endpoints::{PortEndpoints, fair_part};
pub use self::selections::{Selection, Selections};
pub use self::workload::Workload;
