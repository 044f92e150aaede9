//! Look-ups in the kernel's routing table.

use aya_ebpf::bindings::{
    BPF_FIB_LKUP_RET_FRAG_NEEDED, BPF_FIB_LKUP_RET_FWD_DISABLED, BPF_FIB_LKUP_RET_NO_NEIGH,
    BPF_FIB_LKUP_RET_SUCCESS, bpf_fib_lookup,
};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use lodestone_ebpf::{Ip, Mac, Port, Protocol, prefilter};

use crate::kernel::{self, AF_INET, AF_INET6};
use crate::maps::borrow_mut;
use crate::packet::{Frame, Macs};

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Found,
    /// The link is known, but not the MACs.
    Unresolved,
    TooBig,
    /// The kernel will not say, as forwarding is off on the program's link.
    Unknown,
    None,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct NextHop {
    pub link: u32,
    pub macs: Macs,
    pub mtu: u16,
}

/// A route to another node. Asking the kernel costs as much as all the rest of steering.
struct CachedRoute {
    dst: Ip,
    until: u64,
    entrance: u32,
    /// A packet of this size fitted.
    size: u32,
    hop: NextHop,
}

/// How many routes the flows to one node are spread over.
const PATHS: u16 = 8;
const CACHED_ROUTES: u32 = 1024;
const CACHED_NANOSECONDS: u64 = 10_000_000;

#[map]
static ROUTES: PerCpuArray<CachedRoute> = PerCpuArray::with_max_entries(CACHED_ROUTES, 0);

impl NextHop {
    /// As [`Self::find`], but the answer may be some milliseconds old.
    #[inline(always)]
    pub fn find_cached<F: Frame>(
        &mut self,
        frame: F,
        [src, dst]: [&Ip; 2],
        port: Port,
        size: u32,
    ) -> Route {
        let (path, now) = (port.number() % PATHS, kernel::nanoseconds());
        let index =
            (prefilter::position(dst).0 * u32::from(PATHS) + u32::from(path)) % CACHED_ROUTES;
        // SAFETY: only this function borrows the value.
        let Some(cached) = (unsafe { borrow_mut(ROUTES.get_ptr_mut(index)) }) else {
            return Route::None;
        };
        let entrance = frame.link();
        if cached.dst.is(dst)
            && now < cached.until
            && cached.entrance == entrance
            && size <= cached.size
        {
            *self = cached.hop;
            return Route::Found;
        }
        let route = self.find(frame, [src, dst], Port::new(path), size);
        if route == Route::Found {
            *cached = CachedRoute {
                dst: *dst,
                until: now + CACHED_NANOSECONDS,
                entrance,
                size,
                hop: *self,
            };
        }
        route
    }

    /// Fills in the next hop of a UDP packet with these addresses, source port and size.
    #[inline(always)]
    pub fn find<F: Frame>(
        &mut self,
        frame: F,
        [src, dst]: [&Ip; 2],
        port: Port,
        size: u32,
    ) -> Route {
        self.look_up(frame, src, dst, [port.0, size.min(u16::MAX.into()) as u16])
    }

    /// BPF passes five arguments at most, so the port and the size share one.
    #[inline(never)]
    fn look_up<F: Frame>(&mut self, frame: F, src: &Ip, dst: &Ip, [port, size]: [u16; 2]) -> Route {
        // SAFETY: the structure is all numbers.
        let mut query: bpf_fib_lookup = unsafe { core::mem::zeroed() };
        (query.ifindex, query.l4_protocol, query.sport) = (frame.link(), Protocol::UDP.0, port);
        query.__bindgen_anon_1.tot_len = size;
        if dst.is_v4() {
            query.family = AF_INET;
            query.__bindgen_anon_3.ipv4_src = u32::from_ne_bytes(src.v4_octets());
            query.__bindgen_anon_4.ipv4_dst = u32::from_ne_bytes(dst.v4_octets());
        } else {
            query.family = AF_INET6;
            query.__bindgen_anon_3.ipv6_src = bytemuck::must_cast(src.0);
            query.__bindgen_anon_4.ipv6_dst = bytemuck::must_cast(dst.0);
        }
        let size = size_of::<bpf_fib_lookup>() as i32;
        // SAFETY: the context is the program's own, and `query` has that size.
        let result = unsafe { helpers::bpf_fib_lookup(frame.context(), &raw mut query, size, 0) };
        self.link = query.ifindex;
        // SAFETY: the union's members are all numbers.
        let macs = unsafe { query.__bindgen_anon_6.__bindgen_anon_2 };
        self.macs = Macs { dst: Mac::new(macs.dmac), src: Mac::new(macs.smac) };
        // SAFETY: both of the union's members are a number of this size.
        self.mtu = unsafe { query.__bindgen_anon_1.mtu_result };
        match result as u32 {
            BPF_FIB_LKUP_RET_SUCCESS => Route::Found,
            BPF_FIB_LKUP_RET_NO_NEIGH => Route::Unresolved,
            BPF_FIB_LKUP_RET_FRAG_NEEDED => Route::TooBig,
            BPF_FIB_LKUP_RET_FWD_DISABLED => Route::Unknown,
            _ => Route::None,
        }
    }
}
