//! For each kind of object, a pure function that decides its next write and its Events.
//!
//! A change that takes several writes returns the first. The engine calls the function again once
//! that write is done.

pub mod claim;
pub mod class;
mod conditions;
mod decision;
pub mod identity;
pub mod node;
mod node_status;
pub mod peer;
pub mod pod;
pub mod public_ip;
mod ready;
pub mod service;
pub mod taint;

pub use self::decision::Decision;
