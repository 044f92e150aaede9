//! Limits on how often each CPU does something that a flood could make costly.

use lodestone_ebpf::DropReason;

use crate::kernel;
use crate::maps::{BUDGETS, borrow_mut};

#[derive(Clone, Copy)]
pub struct RateLimit {
    /// The index in `BUDGETS`. Drop reasons count up from 0, and the others down from the end.
    index: u32,
    per_tick: u32,
}

impl RateLimit {
    pub const UNKNOWN_ROUTER: Self = Self { index: DropReason::SLOTS - 1, per_tick: 10 };
    /// For packets that enter the daisy chain a second time.
    pub const CHAIN_RESTART: Self = Self { index: DropReason::SLOTS - 2, per_tick: 1000 };
    pub const UNTRANSLATED: Self = Self { index: DropReason::SLOTS - 3, per_tick: 100 };
    pub const SOURCE_TEST: Self = Self { index: DropReason::SLOTS - 4, per_tick: 1000 };

    #[inline(always)]
    pub fn of_punts(reason: DropReason) -> Self {
        Self { index: reason as u32, per_tick: 1000 }
    }

    /// Counts one use, and returns whether it is within the limit.
    #[inline(always)]
    pub fn allows(self) -> bool {
        // SAFETY: only this function borrows the value.
        let budget = unsafe { borrow_mut(BUDGETS.get_ptr_mut(self.index)) };
        let Some([tick, spent]) = budget else { return false };
        let now = kernel::now().0;
        *spent = if *tick == now { spent.saturating_add(1) } else { 1 };
        *tick = now;
        *spent <= self.per_tick
    }
}
