//! Questions for the kernel's routing table.

use aya_ebpf::bindings::{
    BPF_FIB_LKUP_RET_FRAG_NEEDED, BPF_FIB_LKUP_RET_FWD_DISABLED, BPF_FIB_LKUP_RET_NO_NEIGH,
    BPF_FIB_LKUP_RET_SUCCESS, bpf_fib_lookup,
};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use lodestone_ebpf::{Ip, Mac, Port, Protocol, prefilter};

use crate::flows;
use crate::frame::Frame;
use crate::maps::entry;
use crate::packet::Macs;

pub const AF_INET: u8 = 2;
pub const AF_INET6: u8 = 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Found,
    /// The link is known, but not the MACs.
    Unresolved,
    TooBig,
    /// The kernel will not say, as the link in hand does not forward.
    Unknown,
    None,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Hop {
    pub link: u32,
    pub macs: Macs,
    pub mtu: u16,
}

/// A route to another node. Asking the kernel costs as much as all the rest of steering.
struct Recent {
    dst: Ip,
    until: u64,
    entrance: u32,
    /// A packet of this size fitted.
    size: u32,
    hop: Hop,
}

/// Flows to one node are spread over so many routes.
const PATHS: u16 = 8;
const RECENT_ROUTES: u32 = 1024;
const RECENT_NANOSECONDS: u64 = 10_000_000;

#[map]
static ROUTES: PerCpuArray<Recent> = PerCpuArray::with_max_entries(RECENT_ROUTES, 0);

impl Hop {
    /// As [`Self::find`], but the answer may be some milliseconds old.
    #[inline(always)]
    pub fn recall<F: Frame>(
        &mut self,
        frame: F,
        [src, dst]: [&Ip; 2],
        port: Port,
        size: u32,
    ) -> Route {
        let (path, now) = (port.number() % PATHS, flows::nanoseconds());
        let index =
            (prefilter::position(dst).0 * u32::from(PATHS) + u32::from(path)) % RECENT_ROUTES;
        let Some(recent) = entry(ROUTES.get_ptr_mut(index)) else { return Route::None };
        let entrance = frame.link();
        if recent.dst.is(dst)
            && now < recent.until
            && recent.entrance == entrance
            && size <= recent.size
        {
            *self = recent.hop;
            return Route::Found;
        }
        let route = self.find(frame, [src, dst], Port::new(path), size);
        if route == Route::Found {
            *recent =
                Recent { dst: *dst, until: now + RECENT_NANOSECONDS, entrance, size, hop: *self };
        }
        route
    }

    #[inline(always)]
    pub fn find<F: Frame>(
        &mut self,
        frame: F,
        [src, dst]: [&Ip; 2],
        port: Port,
        size: u32,
    ) -> Route {
        (self.link, self.mtu) = (port.0.into(), size.min(u16::MAX.into()) as u16);
        self.look_up(frame, src, dst)
    }

    /// BPF passes five arguments at most, so the port and size come in `link` and `mtu`.
    #[inline(never)]
    fn look_up<F: Frame>(&mut self, frame: F, src: &Ip, dst: &Ip) -> Route {
        // SAFETY: the structure is all numbers.
        let mut query: bpf_fib_lookup = unsafe { core::mem::zeroed() };
        (query.ifindex, query.l4_protocol, query.sport) =
            (frame.link(), Protocol::UDP.0, self.link as u16);
        query.__bindgen_anon_1.tot_len = self.mtu;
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
