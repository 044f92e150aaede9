//! The pins that keep the programs attached while no agent runs.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::tc::{SchedClassifierLink, TcHandle};
use aya::programs::{Link as _, TcAttachType};

use crate::datapath::programs::{TC_EGRESS, TC_TO_POD};
use crate::util::files;

pub const LINKS: &str = "links";
/// Before Linux 6.6, a TC program is a filter, which cannot be pinned. An empty directory then
/// takes the place of its pin, and the filter is found by this priority and handle.
pub const FILTER_PRIORITY: u16 = 1;
pub const FILTER_HANDLE: TcHandle = TcHandle::new(0, 0x10de);

pub fn pin_path(directory: &Path, link: u32, program: &str) -> PathBuf {
    directory.join(format!("{link}-{program}"))
}

/// Detaches every program. Removing the pins would not be enough, as filters outlast them.
pub fn detach_filters(pin_dir: &Path) -> Result<()> {
    let directory = pin_dir.join(LINKS);
    pins(&directory)
        .unwrap_or_default()
        .iter()
        .try_for_each(|(link, program)| unpin(&directory, *link, program))
}

/// Lists the link index and the program's name of each pin.
pub fn pins(directory: &Path) -> Result<Vec<(u32, String)>> {
    let names = fs::read_dir(directory)?.flatten().map(|entry| entry.file_name());
    let parse = |name: &str| {
        name.split_once('-').and_then(|(link, p)| Some((link.parse().ok()?, p.into())))
    };
    Ok(names.filter_map(|name| parse(name.to_str()?)).collect())
}

pub fn unpin(directory: &Path, index: u32, program: &str) -> Result<()> {
    let pin = pin_path(directory, index, program);
    if pin.is_dir() {
        // Detaching fails harmlessly if the link is gone, or the filter has been removed.
        let _ = filter(index, side(program))?.detach();
    }
    files::remove(&pin)
}

pub fn side(program: &str) -> TcAttachType {
    if [TC_EGRESS, TC_TO_POD].contains(&program) {
        TcAttachType::Egress
    } else {
        TcAttachType::Ingress
    }
}

pub fn filter(link: u32, side: TcAttachType) -> Result<SchedClassifierLink> {
    Ok(SchedClassifierLink::attached(link, side.into(), FILTER_PRIORITY, FILTER_HANDLE, None)?)
}

pub fn pinned(pin: &Path) -> Result<FdLink> {
    Ok(PinnedLink::from_pin(pin)?.into())
}

/// Closing our handle leaves the pin as the only owner, so that unpinning detaches.
pub fn keep_pinned(link: FdLink) -> Result<()> {
    drop(link);
    Ok(())
}

pub fn keep_filter(filter: SchedClassifierLink, pin: &Path) -> Result<()> {
    // Dropping the handle would detach the filter.
    std::mem::forget(filter);
    Ok(fs::create_dir_all(pin)?)
}

/// Any existing pin is stale: its network link is gone, or its program is further down the chain.
pub fn replace_pin(link: FdLink, pin: &Path) -> Result<()> {
    files::remove(pin)?;
    link.pin(pin)?;
    Ok(())
}
