//! Everything around the product: set-up, images, the lab, checks and packaging.
//!
//! Set-up and builds run as the user. [`lab`] needs root, and only reads what they left in `target/`.

mod apt;
mod cache;
pub mod cargo;
pub mod check;
pub mod demo;
mod digest;
pub mod dist;
pub mod guest;
pub mod image;
pub mod lab;
pub mod plugin;
pub mod process;
pub mod progress;
pub mod session;
pub mod setup;
pub mod workspace;
