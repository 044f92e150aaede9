//! One module for each subcommand of `lodestone-agent`.

pub mod cleanup;
pub mod inspect;
mod preflight;
pub mod run;
pub mod verify;
