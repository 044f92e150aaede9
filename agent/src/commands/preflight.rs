//! Checks the kernel and the capabilities at start-up, so that a missing one gets a clear message.

use anyhow::{Result, ensure};
use rustix::thread::{CapabilitySet, capabilities};

pub fn check() -> Result<()> {
    let name = rustix::system::uname();
    let release = name.release().to_string_lossy();
    let version: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    ensure!(version >= vec![6, 1], "Lodestone needs Linux 6.1 or later, and this is {release}");
    let needed = CapabilitySet::BPF
        | CapabilitySet::NET_ADMIN
        | CapabilitySet::NET_RAW
        | CapabilitySet::PERFMON;
    let missing = needed - capabilities(None)?.effective;
    let names: Vec<_> = missing.iter_names().map(|(name, _)| name).collect();
    ensure!(
        names.is_empty(),
        "the agent lacks the capabilities {}; add them to its container",
        names.join(", ")
    );
    Ok(())
}
