//! Classes that another backend serves, such as MetalLB or a cloud: what their provisioners are
//! asked, whether they work, and how a Service is pinned to its address.

pub mod pin;
pub mod provisioner;
pub mod request;

pub use self::pin::{Pin, PinStep};
pub use self::request::ClassRequest;
