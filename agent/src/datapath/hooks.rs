//! Attaching the programs to links. Attachments are pinned, and a new agent swaps its programs
//! into them, so no packet meets a link with none.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::tc::{self, NlOptions, SchedClassifierLink, TcAttach, TcHandle};
use aya::programs::{Link as _, LinkOrder, TcAttachType, XdpMode};

use super::tc_chain::{self, Entry};
use super::{TC_EGRESS, TC_FROM_POD, TC_INGRESS, TC_TO_POD, XDP_INGRESS, classifier, xdp};
use crate::files;
use crate::host::{Host, HostLink};

const LINKS: &str = "links";
/// Before Linux 6.6, a TC program is a filter and not a link. A directory then stands for its pin.
const FILTER_PRIORITY: u16 = 1;
const FILTER_HANDLE: TcHandle = TcHandle::new(0, 0x10de);

/// Two programs that each insist on being first must not take turns all the time.
const RETAKE_EVERY: Duration = Duration::from_secs(60);

pub const FOREIGN_XDP: &str = "another XDP program is attached";

/// One of our TC programs was not the first of its chain, or was not in it.
pub struct Displaced {
    pub link: u32,
    pub is_restored: bool,
}

/// What takes a link's incoming packets.
#[derive(Clone, Debug, PartialEq)]
pub enum Hook {
    Xdp,
    Tc { why: String },
}

pub struct Hooks {
    programs: Ebpf,
    directory: PathBuf,
    chains: tc_chain::Reader,
    /// Our TC programs on each link, and when each was last moved back to the front.
    attached: BTreeMap<(u32, &'static str), Option<Instant>>,
}

impl Hooks {
    pub fn new(programs: Ebpf, pin_dir: &Path) -> Result<Self> {
        let directory = pin_dir.join(LINKS);
        fs::create_dir_all(&directory)?;
        Ok(Self {
            programs,
            directory,
            chains: tc_chain::Reader::new()?,
            attached: BTreeMap::new(),
        })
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
    pub fn forget_all_but(&mut self, host: &Host) -> Result<()> {
        let mut stale =
            pins(&self.directory)?.into_iter().filter(|(link, _)| !host.links.contains_key(link));
        stale.try_for_each(|(link, program)| self.unpin(link, &program))
    }

    pub fn attach_to_pod(&mut self, index: u32, both_ways: bool) -> Result<()> {
        if both_ways {
            self.attach_tc(index, TC_TO_POD)?;
        } else {
            self.unpin(index, TC_TO_POD)?;
        }
        self.attach_tc(index, TC_FROM_POD)
    }

    /// `no_xdp` is a reason not to try XDP. With `tc_too`, TC runs behind it, for the packets
    /// that must leave by another link or take a shortcut, and for a bond's ARP and NDP.
    pub fn attach(&mut self, link: &HostLink, no_xdp: Option<&str>, tc_too: bool) -> Result<Hook> {
        // Egress first, so that no packet is delivered whose reply would not be translated.
        self.attach_tc(link.index, TC_EGRESS)?;
        let hook = match no_xdp.map_or_else(|| self.attach_xdp(link).err(), |why| Some(why.into()))
        {
            None => Hook::Xdp,
            Some(why) => Hook::Tc { why },
        };
        if hook == Hook::Xdp && !tc_too {
            self.unpin(link.index, TC_INGRESS)?;
        } else {
            self.attach_tc(link.index, TC_INGRESS)?;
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

    /// Whether a pod's link has another's TC program. If that cannot be read, it may.
    pub fn has_other_programs(&self, link: u32) -> bool {
        let ours = self.entry(link, TC_FROM_POD);
        let chain = self.chains.read(link, side(TC_FROM_POD));
        !chain.is_ok_and(|chain| chain.iter().all(|entry| Some(*entry) == ours))
    }

    /// Another program that runs before ours may end the chain, so ours goes back to the front.
    pub fn keep_first(&mut self, now: Instant) -> Vec<Displaced> {
        let mut displaced = Vec::new();
        for ((link, name), retaken) in self.attached.clone() {
            // It fails if the link has just gone.
            let Ok(chain) = self.chains.read(link, side(name)) else { continue };
            let ours = self.entry(link, name);
            if ours.is_some() && chain.first() == ours.as_ref() {
                continue;
            }
            let is_behind = ours.is_some_and(|ours| chain.contains(&ours));
            let yields = is_behind && retaken.is_some_and(|then| now < then + RETAKE_EVERY);
            let is_restored = !yields && self.attach_first(link, name).is_ok();
            if is_restored {
                self.attached.insert((link, name), Some(now));
            }
            displaced.push(Displaced { link, is_restored });
        }
        displaced
    }

    /// Ours, or an earlier agent's, as its chain lists it.
    fn entry(&self, link: u32, name: &str) -> Option<Entry> {
        if self.chains.has_tcx {
            Some(Entry::Tcx(pinned(&self.pin(link, name)).ok()?.info().ok()?.program_id()))
        } else {
            Some(Entry::Filter { priority: FILTER_PRIORITY, handle: FILTER_HANDLE })
        }
    }

    fn attach_xdp(&mut self, link: &HostLink) -> Result<(), String> {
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
                Some(ErrorKind::ResourceBusy | ErrorKind::AlreadyExists) => FOREIGN_XDP.into(),
                _ => format!("the driver refused XDP: {error:#}"),
            }
        })
    }

    /// Takes an earlier agent's place in the chain, or else the first.
    fn attach_tc(&mut self, link: u32, name: &'static str) -> Result<()> {
        let (pin, has_tcx) = (self.pin(link, name), self.chains.has_tcx);
        let program = classifier(&mut self.programs, name)?;
        let mut swap = || -> Result<()> {
            let old = if has_tcx { pinned(&pin)?.try_into()? } else { filter(link, side(name))? };
            let id = program.attach_to_link(old)?;
            let new = program.take_link(id)?;
            if has_tcx { keep_pinned(new.try_into()?) } else { keep_filter(new, &pin) }
        };
        swap().or_else(|_| self.attach_first(link, name))?;
        self.attached.entry((link, name)).or_default();
        Ok(())
    }

    /// The new attachment is made before an old one goes, so no packet meets neither.
    fn attach_first(&mut self, link: u32, name: &'static str) -> Result<()> {
        let (pin, side) = (self.pin(link, name), side(name));
        let (has_tcx, old) = (self.chains.has_tcx, self.entry(link, name));
        let program = classifier(&mut self.programs, name)?;
        // A chain takes no program twice, so the old attachment keeps the old copy.
        if has_tcx && old == Some(Entry::Tcx(program.info()?.id())) {
            program.unload()?;
            program.load()?;
        }
        let mut attach = |how| -> Result<SchedClassifierLink> {
            let id = program.attach(link, how).with_context(|| format!("cannot attach {name}"))?;
            Ok(program.take_link(id)?)
        };
        if has_tcx {
            let first = TcAttach::Tcx { attach_type: side, order: LinkOrder::first() };
            return replace_pin(attach(first)?.try_into()?, &pin);
        }
        // Among the filters of one priority, the newest runs first.
        let as_filter = |handle| {
            let options = NlOptions { priority: FILTER_PRIORITY, handle, classid: None };
            TcAttach::Netlink { parent: side.into(), options }
        };
        // It fails if the link has one already.
        let _ = tc::qdisc_add_clsact(link);
        let _meanwhile = attach(as_filter(TcHandle::AUTO_ASSIGN))?;
        // It fails if the link has no filter of ours.
        let _ = filter(link, side)?.detach();
        keep_filter(attach(as_filter(FILTER_HANDLE))?, &pin)
    }

    fn pin(&self, index: u32, program: &str) -> PathBuf {
        self.directory.join(format!("{index}-{program}"))
    }

    fn unpin(&mut self, index: u32, program: &str) -> Result<()> {
        self.attached.retain(|(link, name), _| (*link, *name) != (index, program));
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
        // It fails if the link is gone, or someone else has removed the filter.
        let _ = filter(index, side(program))?.detach();
    }
    files::remove(&pin)
}

fn side(program: &str) -> TcAttachType {
    if [TC_EGRESS, TC_TO_POD].contains(&program) {
        TcAttachType::Egress
    } else {
        TcAttachType::Ingress
    }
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

fn keep_filter(filter: SchedClassifierLink, pin: &Path) -> Result<()> {
    // Dropping it would detach it.
    std::mem::forget(filter);
    Ok(fs::create_dir_all(pin)?)
}

/// A pin that is there belongs to a link that is gone, or to one further down the chain.
fn replace_pin(link: FdLink, pin: &Path) -> Result<()> {
    files::remove(pin)?;
    link.pin(pin)?;
    Ok(())
}
