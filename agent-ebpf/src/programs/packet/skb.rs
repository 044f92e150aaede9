//! A frame in TC, which is a socket buffer.

use core::ffi::c_void;
use core::mem::{MaybeUninit, offset_of};
use core::ptr;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::bpf_adj_room_mode::BPF_ADJ_ROOM_MAC;
use aya_ebpf::bindings::{
    __sk_buff, BPF_F_ADJ_ROOM_DECAP_L3_IPV4, BPF_F_ADJ_ROOM_DECAP_L3_IPV6,
    BPF_F_ADJ_ROOM_ENCAP_L3_IPV4, BPF_F_ADJ_ROOM_ENCAP_L3_IPV6, BPF_F_ADJ_ROOM_ENCAP_L4_UDP,
    BPF_F_ADJ_ROOM_FIXED_GSO, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM,
    bpf_redir_neigh, bpf_redir_neigh__bindgen_ty_1,
};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::TcContext;
use lodestone_ebpf::Ip;

use super::checksum::{Delta, Field};
use super::frame::{Frame, Wire, locate, succeeded};
use super::unaligned::{self, Aligned};
use crate::kernel::{AF_INET, AF_INET6};

/// The kernel's helpers are slow. So with `IS_HOT`, they are used only for checksum offload, and for
/// bytes beyond the buffer's linear part.
#[derive(Clone, Copy)]
pub struct Skb<const IS_HOT: bool = true>(*mut __sk_buff);

macro_rules! field {
    ($skb:expr, $name:ident) => {
        // SAFETY: the context is the program's own. Volatile, because the verifier refuses an
        // access that LLVM has merged with another.
        unsafe { (&raw const (*$skb.0).$name).read_volatile() }
    };
}

/// A message from one of our programs to the next. It travels in the high byte of `tc_index`: CNIs and
/// kube-proxy own the bits of `mark`, and Cilium has flags in the low byte. The kernel erases it when
/// another program accepts the packet, so no packet may leave untranslated for the lack of it.
#[derive(Clone, Copy, PartialEq)]
pub enum Mark {
    None = 0,
    /// The packet needs no more work.
    Finished = 0xde00,
    /// It is from the link of a pod with an identity.
    FromIdentity = 0xdf00,
    /// It is from a pod, and has skipped the stack.
    Offloaded = 0xdc00,
}

impl Skb {
    #[inline(always)]
    pub fn new(ctx: &TcContext) -> Self {
        Self(ctx.as_ptr().cast())
    }

    /// # Safety
    /// `context` must be the running program's.
    #[inline(always)]
    pub unsafe fn from_raw(context: *mut __sk_buff) -> Self {
        Self(context)
    }
}

impl<const IS_HOT: bool> Skb<IS_HOT> {
    /// A tagged frame belongs to a VLAN link, which has its own programs.
    #[inline(always)]
    pub fn is_tagged(self) -> bool {
        field!(self, vlan_present) != 0
    }

    /// False for a frame that a switch has flooded to this node.
    #[inline(always)]
    pub fn is_for_this_host(self) -> bool {
        const PACKET_HOST: u32 = 0;
        field!(self, pkt_type) == PACKET_HOST
    }

    /// The link that a forwarded packet came in on, or 0 for the node's own.
    #[inline(always)]
    pub fn came_from(self) -> u32 {
        field!(self, ingress_ifindex)
    }

    #[inline(always)]
    pub fn set_mark(self, mark: Mark) {
        let index = field!(self, tc_index) & 0xff | mark as u32;
        // SAFETY: the context is the program's own.
        unsafe { (&raw mut (*self.0).tc_index).write_volatile(index) }
    }

    /// Returns our mark and clears it. Another program's value is left as it is.
    #[inline(always)]
    pub fn take_mark(self) -> Mark {
        let mark = match field!(self, tc_index) & 0xff00 {
            index if index == Mark::Finished as u32 => Mark::Finished,
            index if index == Mark::FromIdentity as u32 => Mark::FromIdentity,
            index if index == Mark::Offloaded as u32 => Mark::Offloaded,
            _ => return Mark::None,
        };
        self.set_mark(Mark::None);
        mark
    }

    #[inline(always)]
    pub fn priority(self) -> u32 {
        field!(self, priority)
    }

    #[inline(always)]
    pub fn set_priority(self, priority: u32) {
        // SAFETY: the context is the program's own.
        unsafe { (&raw mut (*self.0).priority).write_volatile(priority) }
    }

    #[inline(always)]
    pub fn redirect(self, link: u32, flags: u32) -> i32 {
        // SAFETY: takes only numbers.
        unsafe { helpers::bpf_redirect(link, flags.into()) as i32 }
    }

    /// Redirects to a next hop. The kernel resolves `gateway`, and writes the Ethernet header.
    #[inline(never)]
    pub fn redirect_by(self, link: u32, gateway: &Ip) -> i32 {
        let (family, words): (_, [u32; 4]) = match gateway.is_v4() {
            true => (AF_INET, [u32::from_ne_bytes(gateway.v4_octets()), 0, 0, 0]),
            false => (AF_INET6, bytemuck::must_cast(*gateway)),
        };
        let address = bpf_redir_neigh__bindgen_ty_1 { ipv6_nh: words };
        let mut next_hop = bpf_redir_neigh { nh_family: family.into(), __bindgen_anon_1: address };
        let size = size_of::<bpf_redir_neigh>() as i32;
        // SAFETY: `next_hop` has that size.
        unsafe { helpers::bpf_redirect_neigh(link, &raw mut next_hop, size, 0) as i32 }
    }

    #[inline(always)]
    fn adjust_room(self, bytes: i32, flags: u32) -> Option<()> {
        let flags = (flags | BPF_F_ADJ_ROOM_FIXED_GSO).into();
        // SAFETY: the context is the program's own.
        succeeded(unsafe { helpers::bpf_skb_adjust_room(self.0, bytes, BPF_ADJ_ROOM_MAC, flags) })
    }

    /// Returns `None` for bytes beyond the linear part. They must not be pulled into it: the kernel
    /// panics when it segments an SCTP packet whose first chunk has been.
    #[inline(always)]
    fn locate<T>(self, offset: u32) -> Option<*mut T> {
        const DATA: usize = offset_of!(__sk_buff, data);
        // SAFETY: the context is the program's own, and `data_end` follows `data`.
        IS_HOT.then(|| unsafe { locate::<T, DATA>(self.context(), offset) })?
    }

    #[inline(always)]
    fn read<T: Wire>(self, offset: u32) -> Option<T> {
        let mut value = MaybeUninit::<Aligned<T>>::uninit();
        let (to, size) = (value.as_mut_ptr(), size_of::<T>() as u32);
        // SAFETY: `to` has room for `size` bytes, which the helper has filled if it succeeds.
        unsafe {
            succeeded(helpers::bpf_skb_load_bytes(self.context(), offset, to.cast(), size))?;
            Some((*to).0)
        }
    }

    #[inline(always)]
    fn write<T: Wire>(self, offset: u32, value: T, flags: u32) -> Option<()> {
        let value = Aligned(value);
        let (from, size) = (ptr::from_ref(&value).cast(), size_of::<T>() as u32);
        // SAFETY: `from` holds `size` bytes.
        succeeded(unsafe { helpers::bpf_skb_store_bytes(self.0, offset, from, size, flags.into()) })
    }
}

impl<const IS_HOT: bool> Frame for Skb<IS_HOT> {
    const IS_XDP: bool = false;
    type Cold = Skb<false>;

    #[inline(always)]
    fn cold(self) -> Skb<false> {
        Skb(self.0)
    }

    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn link(self) -> u32 {
        field!(self, ifindex)
    }

    #[inline(always)]
    fn is_ahead_of_a_bond(self) -> bool {
        false
    }

    #[inline(always)]
    fn holds(self, length: u32) -> bool {
        field!(self, len) >= length
    }

    #[inline(always)]
    fn segments(self) -> u32 {
        field!(self, gso_segs).max(1)
    }

    #[inline(always)]
    fn segment_size(self) -> u32 {
        field!(self, gso_size)
    }

    #[inline(always)]
    fn grow(self, bytes: u32, ipv6: bool) -> Option<()> {
        let family = if ipv6 { BPF_F_ADJ_ROOM_ENCAP_L3_IPV6 } else { BPF_F_ADJ_ROOM_ENCAP_L3_IPV4 };
        self.adjust_room(bytes as i32, family | BPF_F_ADJ_ROOM_ENCAP_L4_UDP)
    }

    #[inline(always)]
    fn shrink(self, bytes: u32, to_ipv6: Option<bool>) -> Option<()> {
        let family = match to_ipv6 {
            None => 0,
            Some(false) => BPF_F_ADJ_ROOM_DECAP_L3_IPV4,
            Some(true) => BPF_F_ADJ_ROOM_DECAP_L3_IPV6,
        };
        self.adjust_room(-(bytes as i32), family)
    }

    #[inline(always)]
    fn load<T: Wire>(self, offset: u32) -> Option<T> {
        // SAFETY: `locate` has checked the bounds.
        self.locate::<T>(offset)
            .map(|at| unsafe { unaligned::read(at) })
            .or_else(|| self.read(offset))
    }

    #[inline(always)]
    fn store<T: Wire>(self, offset: u32, value: T) -> Option<()> {
        // SAFETY: `locate` has checked the bounds.
        let stored = self.locate::<T>(offset).map(|at| unsafe { unaligned::write(at, value) });
        stored.or_else(|| self.write(offset, value, 0))
    }

    #[inline(always)]
    fn store_summed<T: Wire>(self, offset: u32, value: T) -> Option<()> {
        self.write(offset, value, BPF_F_RECOMPUTE_CSUM)
    }

    #[inline(always)]
    fn adjust_checksum(self, field: Field, pseudo_header: Delta, content: Delta) -> Option<()> {
        let flags = if field.optional { BPF_F_MARK_MANGLED_0 } else { 0 };
        let replace = |delta: Delta, flags: u32| {
            let delta = delta.folded().into();
            // Both values are zero in ones' complement, and so change nothing.
            if matches!(delta, 0 | 0xffff) {
                return Some(());
            }
            // SAFETY: the context is the program's own.
            succeeded(unsafe {
                helpers::bpf_l4_csum_replace(self.0, field.offset, 0, delta, flags.into())
            })
        };
        // An offloaded checksum holds only the pseudo-header so far, so the two go separately.
        replace(pseudo_header, flags | BPF_F_PSEUDO_HDR)?;
        replace(content, flags)
    }

    #[inline(always)]
    fn resize(self, length: u32) -> Option<()> {
        // SAFETY: the context is the program's own.
        succeeded(unsafe { helpers::bpf_skb_change_tail(self.0, length, 0) })
    }
}
