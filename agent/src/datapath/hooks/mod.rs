//! Attaching the programs to links. Attachments are pinned, and a new agent swaps its programs
//! into them, so no packet meets a link with none.

mod pins;
mod tc_chain;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::tc::{self, NlOptions, SchedClassifierLink, TcAttach, TcHandle};
use aya::programs::{Link as _, LinkOrder, XdpMode};

pub use self::pins::detach_filters;
use self::pins::{
    FILTER_HANDLE, FILTER_PRIORITY, LINKS, filter, keep_filter, keep_pinned, pin_path, pinned,
    pins, replace_pin, side, unpin,
};
use self::tc_chain::Entry;
use super::programs::{
    TC_EGRESS, TC_FROM_POD, TC_INGRESS, TC_TO_POD, XDP_INGRESS, classifier, xdp,
};
use crate::host::{Host, HostLink};

/// Limits how often we move back to the front, in case another program also insists on being first.
const REATTACH_AT_MOST_EVERY: Duration = Duration::from_secs(60);

/// Why a link is hooked in TC and not in XDP. The text is reported as the link's `hook_reason`.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NoXdp {
    #[error("agent.hook is tc")]
    TcChosen,
    #[error("Calico tries to remove other XDP programs")]
    Calico,
    /// A NIC may strip the VLAN tag before XDP sees the frame.
    #[error("the link carries VLANs")]
    Vlans,
    #[error("another XDP program is attached")]
    ForeignProgram,
    #[error("the driver has no native XDP")]
    Unsupported,
    #[error("the driver refused XDP: {0}")]
    Refused(String),
}

/// One of our TC programs was not the first of its chain, or was not in it.
pub struct Displaced {
    pub link: u32,
    pub is_restored: bool,
}

/// The hook at which our program sees a link's incoming packets.
#[derive(Clone, Debug, PartialEq)]
pub enum AttachedHook {
    Xdp,
    Tc { why: NoXdp },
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

    /// Attaches to an uplink. `no_xdp` is a reason not to try XDP. With `tc_too`, the TC program is
    /// attached behind XDP as well, for offloaded flows, packets that must leave by another link,
    /// and a bond's ARP and NDP.
    pub fn attach(
        &mut self,
        link: &HostLink,
        no_xdp: Option<NoXdp>,
        tc_too: bool,
    ) -> Result<AttachedHook> {
        // Egress is attached first, so that no packet is delivered whose reply would not be
        // translated.
        self.attach_tc(link.index, TC_EGRESS)?;
        let hook = match no_xdp.or_else(|| self.attach_xdp(link).err()) {
            None => AttachedHook::Xdp,
            Some(why) => AttachedHook::Tc { why },
        };
        if hook == AttachedHook::Xdp && !tc_too {
            self.unpin(link.index, TC_INGRESS)?;
        } else {
            self.attach_tc(link.index, TC_INGRESS)?;
        }
        if hook != AttachedHook::Xdp {
            self.unpin(link.index, XDP_INGRESS)?;
        }
        Ok(hook)
    }

    pub fn detach(&mut self, index: u32) -> Result<()> {
        [XDP_INGRESS, TC_INGRESS, TC_EGRESS]
            .into_iter()
            .try_for_each(|name| self.unpin(index, name))
    }

    /// Whether a pod's link has a TC program that is not ours. If that cannot be read, assumes so.
    pub fn has_other_programs(&self, link: u32) -> bool {
        let ours = self.entry(link, TC_FROM_POD);
        let chain = self.chains.read(link, side(TC_FROM_POD));
        !chain.is_ok_and(|chain| chain.iter().all(|entry| Some(*entry) == ours))
    }

    /// Moves our TC programs back to the front of their chains, as an earlier one may end the
    /// chain.
    pub fn keep_first(&mut self, now: Instant) -> Vec<Displaced> {
        let mut displaced = Vec::new();
        for ((link, name), reattached) in self.attached.clone() {
            // Reading fails if the link has just been deleted.
            let Ok(chain) = self.chains.read(link, side(name)) else { continue };
            let ours = self.entry(link, name);
            if ours.is_some() && chain.first() == ours.as_ref() {
                continue;
            }
            let is_behind = ours.is_some_and(|ours| chain.contains(&ours));
            let yields =
                is_behind && reattached.is_some_and(|then| now < then + REATTACH_AT_MOST_EVERY);
            let is_restored = !yields && self.attach_first(link, name).is_ok();
            if is_restored {
                self.attached.insert((link, name), Some(now));
            }
            displaced.push(Displaced { link, is_restored });
        }
        displaced
    }

    /// How the chain lists our program, whether this agent or an earlier one attached it.
    fn entry(&self, link: u32, name: &str) -> Option<Entry> {
        if self.chains.has_tcx {
            Some(Entry::Tcx(pinned(&self.pin(link, name)).ok()?.info().ok()?.program_id()))
        } else {
            Some(Entry::Filter { priority: FILTER_PRIORITY, handle: FILTER_HANDLE })
        }
    }

    fn attach_xdp(&mut self, link: &HostLink) -> Result<(), NoXdp> {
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
                Some(ErrorKind::Unsupported) => NoXdp::Unsupported,
                Some(ErrorKind::ResourceBusy | ErrorKind::AlreadyExists) => NoXdp::ForeignProgram,
                _ => NoXdp::Refused(format!("{error:#}")),
            }
        })
    }

    /// Replaces an earlier agent's program in place or, if there is none, attaches at the front.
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

    /// Attaches at the front before it removes the old attachment, so that every packet meets one.
    fn attach_first(&mut self, link: u32, name: &'static str) -> Result<()> {
        let (pin, side) = (self.pin(link, name), side(name));
        let (has_tcx, old) = (self.chains.has_tcx, self.entry(link, name));
        let program = classifier(&mut self.programs, name)?;
        // TCX refuses the same program twice in a chain, so a second copy is loaded.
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
        // Adding the qdisc fails harmlessly if the link already has it.
        let _ = tc::qdisc_add_clsact(link);
        let _meanwhile = attach(as_filter(TcHandle::AUTO_ASSIGN))?;
        // Detaching fails harmlessly if the link has no filter of ours.
        let _ = filter(link, side)?.detach();
        keep_filter(attach(as_filter(FILTER_HANDLE))?, &pin)
    }

    fn pin(&self, index: u32, program: &str) -> PathBuf {
        pin_path(&self.directory, index, program)
    }

    fn unpin(&mut self, index: u32, program: &str) -> Result<()> {
        self.attached.retain(|(link, name), _| (*link, *name) != (index, program));
        unpin(&self.directory, index, program)
    }
}
