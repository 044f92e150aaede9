//! The parsed form of each object, with only the fields that decisions read.
//!
//! Comparing two views of an object tells whether a change to it matters.

mod bgp;
mod binding;
mod datapath;
mod identity;
pub mod json;
mod node;
mod pod;
pub mod pool;
mod provisioner;
pub mod quota;
mod service;
mod slice;
mod spec;

pub use self::bgp::ClassBgp;
pub use self::binding::{ClaimExt, PublicIPExt};
pub use self::identity::IdentityView;
pub use self::json::{Labels, items, text};
pub use self::node::{LinkView, NodeView, Preference};
pub use self::pod::{MIRROR_ANNOTATION, PodView};
pub use self::pool::Pool;
pub use self::provisioner::{Adoption, ProvisionerError, ProvisionerState};
pub use self::service::{Balancer, ExposedPort, Mark, Marks, ServiceView};
pub use self::slice::{Health, SliceView};
pub use self::spec::{FirstError, one_network};
