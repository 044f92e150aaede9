//! What the container runtime's hook and the agent share: one line of JSON each way on a socket,
//! two directories, and the runtime's own record of each pod's network.

pub mod guard;
mod record;

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::record::{Annotations, Attachment, CniResult, POD_LINK, RESULTS_DIR, Record};

/// The hook's `type` in the runtime's configuration, and so its file's name.
pub const PLUGIN: &str = "lodestone-cni";
/// The agent answers well within this, unless it hangs.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(45);

pub fn socket(state_dir: &Path) -> PathBuf {
    state_dir.join("cni.sock")
}

/// Holds the marks that the hook leaves, to show that the runtime runs it.
pub fn called_dir(state_dir: &Path) -> PathBuf {
    state_dir.join("called")
}

/// How the runtime has run the hook.
#[derive(Clone, Copy)]
pub enum Interface {
    Nri,
    Cni,
}

impl Interface {
    /// The path of the empty file that marks a call through this interface for one sandbox.
    pub fn mark(self, state_dir: &Path, sandbox: &str) -> PathBuf {
        called_dir(state_dir).join(sandbox).with_extension(match self {
            Self::Nri => "nri",
            Self::Cni => "cni",
        })
    }
}

/// The hook's own part of the runtime's configuration.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub state_dir: PathBuf,
    pub maps_dir: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub attachment: Attachment,
    /// Whether the pod may have an identity, and so must not start until the controller has said.
    pub guarded: bool,
}

pub type Answer = Result<(), String>;
