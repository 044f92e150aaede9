//! A frame in XDP.

use core::ffi::c_void;
use core::mem::offset_of;

use aya_ebpf::bindings::xdp_md;
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::XdpContext;

use super::checksum::{Delta, Field};
use super::frame::{Frame, Wire, locate, succeeded};
use super::unaligned;
use crate::maps::BONDS;

#[derive(Clone, Copy)]
pub struct XdpFrame(*mut xdp_md);

impl XdpFrame {
    #[inline(always)]
    pub fn new(ctx: &XdpContext) -> Self {
        Self(ctx.ctx)
    }

    /// # Safety
    /// `context` must be the running program's.
    #[inline(always)]
    pub unsafe fn from_raw(context: *mut xdp_md) -> Self {
        Self(context)
    }

    #[inline(always)]
    fn locate<T>(self, offset: u32) -> Option<*mut T> {
        // SAFETY: the context is the program's own, and `data_end` follows `data`.
        unsafe { locate::<T, { offset_of!(xdp_md, data) }>(self.context(), offset) }
    }

    #[inline(always)]
    fn device(self) -> u32 {
        XdpContext::new(self.0).ingress_ifindex() as u32
    }

    #[inline(always)]
    fn bond(self) -> Option<u32> {
        BONDS.get(self.device()).copied().filter(|bond| *bond != 0)
    }

    #[inline(always)]
    fn move_start(self, bytes: i32) -> Option<()> {
        // SAFETY: the context is the program's own, and no pointer into the frame is kept.
        succeeded(unsafe { helpers::bpf_xdp_adjust_head(self.0, bytes) })
    }

    #[inline(always)]
    fn length(self) -> u32 {
        // SAFETY: the context is the program's own.
        unsafe { helpers::bpf_xdp_get_buff_len(self.0) as u32 }
    }
}

impl Frame for XdpFrame {
    const IS_XDP: bool = true;
    type Cold = Self;

    #[inline(always)]
    fn cold(self) -> Self {
        self
    }

    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn link(self) -> u32 {
        self.bond().unwrap_or(self.device())
    }

    #[inline(always)]
    fn is_ahead_of_a_bond(self) -> bool {
        self.bond().is_some()
    }

    #[inline(always)]
    fn holds(self, length: u32) -> bool {
        self.length() >= length
    }

    #[inline(always)]
    fn segments(self) -> u32 {
        1
    }

    #[inline(always)]
    fn segment_size(self) -> u32 {
        0
    }

    #[inline(always)]
    fn grow(self, bytes: u32, _: bool) -> Option<()> {
        self.move_start(-(bytes as i32))
    }

    #[inline(always)]
    fn shrink(self, bytes: u32, _: Option<bool>) -> Option<()> {
        self.move_start(bytes as i32)
    }

    #[inline(always)]
    fn load<T: Wire>(self, offset: u32) -> Option<T> {
        // SAFETY: `locate` has checked the bounds.
        self.locate::<T>(offset).map(|at| unsafe { unaligned::read(at) })
    }

    #[inline(always)]
    fn store<T: Wire>(self, offset: u32, value: T) -> Option<()> {
        // SAFETY: `locate` has checked the bounds.
        self.locate::<T>(offset).map(|at| unsafe { unaligned::write(at, value) })
    }

    #[inline(always)]
    fn store_summed<T: Wire>(self, offset: u32, value: T) -> Option<()> {
        self.store(offset, value)
    }

    #[inline(always)]
    fn adjust_checksum(self, field: Field, pseudo_header: Delta, content: Delta) -> Option<()> {
        let old = self.load(field.offset)?;
        self.store(field.offset, field.adjusted(old, pseudo_header + content))
    }

    #[inline(always)]
    fn resize(self, length: u32) -> Option<()> {
        let growth = length as i32 - self.length() as i32;
        // SAFETY: the context is the program's own, and no pointer into the frame is kept.
        succeeded(unsafe { helpers::bpf_xdp_adjust_tail(self.0, growth) })
    }
}
