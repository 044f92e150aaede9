//! Reading and writing a frame, the same way in XDP and in TC.

use core::arch::asm;
use core::ffi::c_void;
use core::mem::{MaybeUninit, offset_of};
use core::ptr;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::bpf_adj_room_mode::BPF_ADJ_ROOM_MAC;
use aya_ebpf::bindings::{
    __sk_buff, BPF_F_ADJ_ROOM_DECAP_L3_IPV4, BPF_F_ADJ_ROOM_DECAP_L3_IPV6,
    BPF_F_ADJ_ROOM_ENCAP_L3_IPV4, BPF_F_ADJ_ROOM_ENCAP_L3_IPV6, BPF_F_ADJ_ROOM_ENCAP_L4_UDP,
    BPF_F_ADJ_ROOM_FIXED_GSO, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM,
    bpf_redir_neigh, bpf_redir_neigh__bindgen_ty_1, xdp_md,
};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::{TcContext, XdpContext};
use lodestone_ebpf::Ip;

use crate::checksum::{Delta, Field};
use crate::maps::BONDS;
use crate::route::{AF_INET, AF_INET6};

/// `T` is always a wire header or a number, for which any bytes are valid.
pub trait Frame: Copy {
    const IS_XDP: bool;
    /// The same frame, for code that seldom runs: slower, but with fewer branches to verify.
    type Cold: Frame;

    fn cold(self) -> Self::Cold;
    fn context(self) -> *mut c_void;
    /// The link that the program is running on.
    fn link(self) -> u32;
    /// Whether it is running on a member of that link, before the bond has dropped the copies
    /// of a broadcast that its other members got.
    fn is_ahead_of_a_bond(self) -> bool;
    fn holds(self, length: u32) -> bool;
    /// How many packets on the wire this one stands for.
    fn segments(self) -> u32;
    /// The payload of each, or 0 if it is only one.
    fn segment_size(self) -> u32;
    fn load<T: Copy>(self, offset: u32) -> Option<T>;
    /// For the Ethernet header, and for changes that a checksum field makes up for.
    fn store<T: Copy>(self, offset: u32, value: T) -> Option<()>;
    /// For the IP header, whose changes the NIC's sum of the packet must follow.
    fn store_summed<T: Copy>(self, offset: u32, value: T) -> Option<()>;
    /// Updates a transport checksum for changes to its pseudo-header and to its own bytes.
    fn adjust_checksum(self, field: Field, pseudo_header: Delta, content: Delta) -> Option<()>;
    fn resize(self, length: u32) -> Option<()>;
    /// Makes room for a UDP tunnel's headers after the Ethernet header, which must be written anew.
    fn grow(self, bytes: u32, ipv6: bool) -> Option<()>;
    /// The opposite. `to_ipv6` is the family inside, if it is not the same.
    fn shrink(self, bytes: u32, to_ipv6: Option<bool>) -> Option<()>;

    /// XDP can only send to links whose driver allows it, so it leaves other links to TC.
    #[inline(always)]
    fn reaches(self, link: u32) -> bool {
        !Self::IS_XDP || link == self.link()
    }
}

/// Lets LLVM copy a header in words. The kernel allows unaligned access to packets on the
/// architectures that we run on.
#[repr(C, align(8))]
#[derive(Clone, Copy)]
struct Words<T>(T);

/// No header of interest starts further in.
pub const MAX_OFFSET: u32 = 0x3ff;

/// `DATA` is where the context has the frame's start, with its end in the next field. In assembly,
/// because LLVM rearranges a bounds check into forms that the verifier cannot follow.
#[inline(always)]
fn locate<T, const DATA: usize>(context: *mut c_void, offset: u32) -> Option<*mut Words<T>> {
    let start: *mut Words<T>;
    // SAFETY: reads the context's two pointers, and compares them.
    unsafe {
        asm!(
            "{start} = *(u32 *)({ctx} + {DATA})",
            "{end} = *(u32 *)({ctx} + {DATA_END})",
            "{offset} &= {MAX_OFFSET}",
            "{start} += {offset}",
            "{offset} = {start}",
            "{offset} += {SIZE}",
            "if {offset} <= {end} goto +1",
            "{start} = 0",
            ctx = in(reg) context,
            offset = inout(reg) u64::from(offset) => _,
            start = out(reg) start,
            end = out(reg) _,
            DATA = const DATA,
            DATA_END = const DATA + size_of::<u32>(),
            MAX_OFFSET = const MAX_OFFSET,
            SIZE = const size_of::<T>(),
            options(nostack, readonly),
        );
    }
    (!start.is_null()).then_some(start)
}

#[derive(Clone, Copy)]
pub struct XdpFrame(*mut xdp_md);

impl XdpFrame {
    #[inline(always)]
    pub fn new(ctx: &XdpContext) -> Self {
        Self(ctx.ctx)
    }

    #[inline(always)]
    pub fn of(context: *mut xdp_md) -> Self {
        Self(context)
    }

    #[inline(always)]
    fn locate<T>(self, offset: u32) -> Option<*mut Words<T>> {
        locate::<T, { offset_of!(xdp_md, data) }>(self.context(), offset)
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
    fn load<T: Copy>(self, offset: u32) -> Option<T> {
        // SAFETY: `locate` has checked the bounds.
        self.locate::<T>(offset).map(|at| unsafe { (*at).0 })
    }

    #[inline(always)]
    fn store<T: Copy>(self, offset: u32, value: T) -> Option<()> {
        // SAFETY: `locate` has checked the bounds.
        self.locate::<T>(offset).map(|at| unsafe { (*at).0 = value })
    }

    #[inline(always)]
    fn store_summed<T: Copy>(self, offset: u32, value: T) -> Option<()> {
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

/// Helpers are slow, so it uses them only for what is in pages, and for checksum offload.
#[derive(Clone, Copy)]
pub struct Skb<const IS_HOT: bool = true>(*mut __sk_buff);

macro_rules! field {
    ($skb:expr, $name:ident) => {
        // SAFETY: the context is the program's own. Volatile, because the verifier refuses an
        // access that LLVM has merged with another.
        unsafe { (&raw const (*$skb.0).$name).read_volatile() }
    };
}

/// A note from one of our programs to the next. It travels in the high byte of `tc_index`: CNIs and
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
    Shortcut = 0xdc00,
}

impl Skb {
    #[inline(always)]
    pub fn new(ctx: &TcContext) -> Self {
        Self(ctx.as_ptr().cast())
    }

    #[inline(always)]
    pub fn of(context: *mut __sk_buff) -> Self {
        Self(context)
    }
}

impl<const IS_HOT: bool> Skb<IS_HOT> {
    /// A tagged frame belongs to a VLAN link, which has its own programs.
    #[inline(always)]
    pub fn is_tagged(self) -> bool {
        field!(self, vlan_present) != 0
    }

    /// Not one that a switch has flooded.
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

    /// Clears ours, and leaves anyone else's.
    #[inline(always)]
    pub fn take_mark(self) -> Mark {
        let mark = match field!(self, tc_index) & 0xff00 {
            index if index == Mark::Finished as u32 => Mark::Finished,
            index if index == Mark::FromIdentity as u32 => Mark::FromIdentity,
            index if index == Mark::Shortcut as u32 => Mark::Shortcut,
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

    /// The kernel resolves `gateway`, and writes the Ethernet header.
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

    /// `None` also for what is in pages. That must stay there: the kernel panics when it segments
    /// an SCTP packet whose first chunk has been pulled into the head.
    #[inline(always)]
    fn locate<T>(self, offset: u32) -> Option<*mut Words<T>> {
        IS_HOT.then(|| locate::<T, { offset_of!(__sk_buff, data) }>(self.context(), offset))?
    }

    #[inline(always)]
    fn read<T: Copy>(self, offset: u32) -> Option<T> {
        let mut value = MaybeUninit::<Words<T>>::uninit();
        let (to, size) = (value.as_mut_ptr(), size_of::<T>() as u32);
        // SAFETY: `to` has room for `size` bytes, which the helper has filled if it succeeds.
        unsafe {
            succeeded(helpers::bpf_skb_load_bytes(self.context(), offset, to.cast(), size))?;
            Some((*to).0)
        }
    }

    #[inline(always)]
    fn write<T>(self, offset: u32, value: T, flags: u32) -> Option<()> {
        let value = Words(value);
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
    fn load<T: Copy>(self, offset: u32) -> Option<T> {
        // SAFETY: `locate` has checked the bounds.
        self.locate::<T>(offset).map(|at| unsafe { (*at).0 }).or_else(|| self.read(offset))
    }

    #[inline(always)]
    fn store<T: Copy>(self, offset: u32, value: T) -> Option<()> {
        // SAFETY: `locate` has checked the bounds.
        let stored = self.locate::<T>(offset).map(|at| unsafe { (*at).0 = value });
        stored.or_else(|| self.write(offset, value, 0))
    }

    #[inline(always)]
    fn store_summed<T: Copy>(self, offset: u32, value: T) -> Option<()> {
        self.write(offset, value, BPF_F_RECOMPUTE_CSUM)
    }

    #[inline(always)]
    fn adjust_checksum(self, field: Field, pseudo_header: Delta, content: Delta) -> Option<()> {
        let flags = if field.optional { BPF_F_MARK_MANGLED_0 } else { 0 };
        let replace = |delta: Delta, flags: u32| {
            let delta = delta.folded().into();
            // Both are zero in ones' complement.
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

#[inline(always)]
fn succeeded(result: i64) -> Option<()> {
    (result == 0).then_some(())
}
