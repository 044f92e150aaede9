//! A hook is a list of stages, joined by `?`. The first stage that reaches a verdict ends the list.

use core::ops::ControlFlow::{self, Break, Continue};

use crate::packet::{Frame, Packet, Verdict};
use crate::responders::neighbour;

pub type Stage<T = ()> = ControlFlow<Verdict, T>;

/// A packet that gets through every stage passes.
#[inline(always)]
pub fn verdict_of(stages: Stage) -> Verdict {
    stages.break_value().unwrap_or(Verdict::Pass)
}

/// Ends the list, unless `verdict` lets the packet pass.
#[inline(always)]
pub fn unless_passed(verdict: Verdict) -> Stage {
    if verdict == Verdict::Pass { Continue(()) } else { Break(verdict) }
}

/// A stage of both directions.
#[inline(always)]
pub fn answer_ndp<F: Frame>(frame: F, packet: &Packet) -> Stage {
    if neighbour::may_be_ndp(packet) {
        unless_passed(neighbour::answer_ndp(frame.cold(), packet))?;
    }
    Continue(())
}
