//! Attaching the programs to links. Attachments are pinned, and a new agent swaps its programs
//! into them, so no packet meets a link with none.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::tc::{self, NlOptions, SchedClassifierLink, TcAttach, TcHandle};
use aya::programs::{Link as _, LinkOrder, TcAttachType, XdpMode};
use aya::util::KernelVersion;

use super::{TC_EGRESS, TC_FROM_POD, TC_INGRESS, TC_TO_POD, XDP_INGRESS, classifier, xdp};
use crate::files;
use crate::host::{Host, Link};

const LINKS: &str = "links";
/// Before Linux 6.6, a TC program is a filter and not a link. A directory then stands for its pin.
const FILTER_PRIORITY: u16 = 1;
const FILTER_HANDLE: TcHandle = TcHandle::new(0, 0x10de);

/// What takes a link's incoming packets.
#[derive(Clone, Debug, PartialEq)]
pub enum Hook {
    Xdp,
    Tc { why: String },
}

pub struct Hooks {
    programs: Ebpf,
    directory: PathBuf,
}

impl Hooks {
    pub fn new(programs: Ebpf, pin_dir: &Path) -> Result<Self> {
        let directory = pin_dir.join(LINKS);
        fs::create_dir_all(&directory)?;
        Ok(Self { programs, directory })
    }

    /// The uplinks that an earlier agent hooked.
    pub fn pinned_uplinks(&self) -> Result<BTreeSet<u32>> {
        Ok(pins(&self.directory)?
            .into_iter()
            .filter(|(_, name)| name == TC_EGRESS)
            .map(|(link, _)| link)
            .collect())
    }

    /// Removes the pins of links that are gone.
    pub fn forget_all_but(&self, host: &Host) -> Result<()> {
        let mut stale =
            pins(&self.directory)?.into_iter().filter(|(link, _)| !host.links.contains_key(link));
        stale.try_for_each(|(link, program)| self.unpin(link, &program))
    }

    pub fn attach_to_pod(&mut self, index: u32, both_ways: bool) -> Result<()> {
        if both_ways {
            self.attach_tc(index, TC_TO_POD, TcAttachType::Egress)?;
        } else {
            self.unpin(index, TC_TO_POD)?;
        }
        self.attach_tc(index, TC_FROM_POD, TcAttachType::Ingress)
    }

    /// `no_xdp` is a reason not to try XDP. With `tc_too`, TC runs behind it, for the packets
    /// that must leave by another link or take a shortcut, and for a bond's ARP and NDP.
    pub fn attach(&mut self, link: &Link, no_xdp: Option<&str>, tc_too: bool) -> Result<Hook> {
        // Egress first, so that no packet is delivered whose reply would not be translated.
        self.attach_tc(link.index, TC_EGRESS, TcAttachType::Egress)?;
        let hook = match no_xdp.map_or_else(|| self.attach_xdp(link).err(), |why| Some(why.into()))
        {
            None => Hook::Xdp,
            Some(why) => Hook::Tc { why },
        };
        if hook == Hook::Xdp && !tc_too {
            self.unpin(link.index, TC_INGRESS)?;
        } else {
            self.attach_tc(link.index, TC_INGRESS, TcAttachType::Ingress)?;
        }
        if hook != Hook::Xdp {
            self.unpin(link.index, XDP_INGRESS)?;
        }
        Ok(hook)
    }

    pub fn detach(&mut self, index: u32) -> Result<()> {
        [XDP_INGRESS, TC_INGRESS, TC_EGRESS]
            .into_iter()
            .try_for_each(|name| self.unpin(index, name))
    }

    fn attach_xdp(&mut self, link: &Link) -> Result<(), String> {
        let pin = self.pin(link.index, XDP_INGRESS);
        let mut attach = || -> Result<()> {
            let program = xdp(&mut self.programs)?;
            let swapped = pinned(&pin).and_then(|old| Ok(program.attach_to_link(old.try_into()?)?));
            if let Ok(id) = swapped {
                return keep_pinned(program.take_link(id)?.try_into()?);
            }
            let id = program.attach(link.index, XdpMode::Driver)?;
            replace_pin(program.take_link(id)?.try_into()?, &pin)
        };
        attach().map_err(|error| {
            let cause = error.chain().find_map(|cause| cause.downcast_ref::<std::io::Error>());
            match cause.map(std::io::Error::kind) {
                Some(ErrorKind::Unsupported) => "the driver has no native XDP".into(),
                Some(ErrorKind::ResourceBusy | ErrorKind::AlreadyExists) => {
                    "another XDP program is attached".into()
                }
                _ => format!("the driver refused XDP: {error:#}"),
            }
        })
    }

    fn attach_tc(&mut self, link: u32, name: &'static str, side: TcAttachType) -> Result<()> {
        let pin = self.pin(link, name);
        let program = classifier(&mut self.programs, name)?;
        if KernelVersion::current()? < KernelVersion::new(6, 6, 0) {
            fs::create_dir_all(&pin)?;
            // It fails if the link has one already.
            let _ = tc::qdisc_add_clsact(link);
            let id = program.attach_to_link(filter(link, side)?).or_else(|_| {
                let options =
                    NlOptions { priority: FILTER_PRIORITY, handle: FILTER_HANDLE, classid: None };
                program.attach(link, TcAttach::Netlink { parent: side.into(), options })
            });
            let filter = program.take_link(id.with_context(|| format!("cannot attach {name}"))?)?;
            // Dropping it would detach it.
            std::mem::forget(filter);
            return Ok(());
        }
        let swapped = pinned(&pin).and_then(|old| Ok(program.attach_to_link(old.try_into()?)?));
        if let Ok(id) = swapped {
            return keep_pinned(program.take_link(id)?.try_into()?);
        }
        // First, as another program may end the chain. Ours lets it go on.
        let id = program
            .attach(link, TcAttach::Tcx { attach_type: side, order: LinkOrder::first() })
            .with_context(|| format!("cannot attach {name}"))?;
        replace_pin(program.take_link(id)?.try_into()?, &pin)
    }

    fn pin(&self, index: u32, program: &str) -> PathBuf {
        self.directory.join(format!("{index}-{program}"))
    }

    fn unpin(&self, index: u32, program: &str) -> Result<()> {
        unpin(&self.directory, index, program)
    }
}

/// Links go with their pins, but filters must be removed one by one.
pub fn detach_filters(pin_dir: &Path) -> Result<()> {
    let directory = pin_dir.join(LINKS);
    pins(&directory)
        .unwrap_or_default()
        .iter()
        .try_for_each(|(link, program)| unpin(&directory, *link, program))
}

/// Each pin's link and program.
fn pins(directory: &Path) -> Result<Vec<(u32, String)>> {
    let names = fs::read_dir(directory)?.flatten().map(|entry| entry.file_name());
    let parse = |name: &str| {
        name.split_once('-').and_then(|(link, p)| Some((link.parse().ok()?, p.into())))
    };
    Ok(names.filter_map(|name| parse(name.to_str()?)).collect())
}

fn unpin(directory: &Path, index: u32, program: &str) -> Result<()> {
    let pin = directory.join(format!("{index}-{program}"));
    if pin.is_dir() {
        let side = if [TC_EGRESS, TC_TO_POD].contains(&program) {
            TcAttachType::Egress
        } else {
            TcAttachType::Ingress
        };
        // It fails if the link is gone, or someone else has removed the filter.
        let _ = filter(index, side)?.detach();
    }
    files::remove(&pin)
}

fn filter(link: u32, side: TcAttachType) -> Result<SchedClassifierLink> {
    Ok(SchedClassifierLink::attached(link, side.into(), FILTER_PRIORITY, FILTER_HANDLE, None)?)
}

fn pinned(pin: &Path) -> Result<FdLink> {
    Ok(PinnedLink::from_pin(pin)?.into())
}

/// Closing our handle leaves the pin as the only owner, so that unpinning detaches.
fn keep_pinned(link: FdLink) -> Result<()> {
    drop(link);
    Ok(())
}

/// A pin that is there belongs to a link that is gone.
fn replace_pin(link: FdLink, pin: &Path) -> Result<()> {
    files::remove(pin)?;
    link.pin(pin)?;
    Ok(())
}
