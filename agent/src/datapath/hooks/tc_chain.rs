//! Lists the TC programs on one side of a link, in the order in which they run.

use std::io;
use std::pin::pin;

use anyhow::Result;
use aya::programs::TcAttachType;
use aya::programs::tc::TcHandle;
use aya::util::KernelVersion;
use futures::FutureExt;
use futures::executor::block_on_stream;
use rtnetlink::Handle;
use tokio_util::task::AbortOnDropHandle;

/// From `linux/bpf.h`.
const PROG_QUERY: i32 = 16;
const TCX_INGRESS: u32 = 46;
const TCX_EGRESS: u32 = 47;
const MAX_TCX_PROGRAMS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Entry {
    /// A TCX program, by its ID. All TCX programs run before any filter.
    Tcx(u32),
    Filter {
        priority: u16,
        handle: TcHandle,
    },
}

pub struct Reader {
    netlink: Handle,
    _connection: AbortOnDropHandle<()>,
    pub has_tcx: bool,
}

impl Reader {
    pub fn new() -> Result<Self> {
        let (connection, netlink, _) = rtnetlink::new_connection()?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection.map(drop)));
        let has_tcx = KernelVersion::current()? >= KernelVersion::new(6, 6, 0);
        Ok(Self { netlink, _connection, has_tcx })
    }

    /// Blocks, so it must not be called on a thread that runs the runtime's tasks.
    pub fn read(&self, link: u32, side: TcAttachType) -> Result<Vec<Entry>> {
        let mut chain = if self.has_tcx { tcx_programs(link, side)? } else { Vec::new() };
        let filters = self.netlink.traffic_filter().dump().dev(link)?;
        for filter in block_on_stream(pin!(filters.parent(TcHandle::from(side).into()).execute())) {
            let header = filter?.header;
            let (priority, handle) = ((header.info >> 16) as u16, u32::from(header.handle).into());
            chain.push(Entry::Filter { priority, handle });
        }
        // The kernel also lists each priority by itself, with no handle.
        chain.retain(|entry| !matches!(entry, Entry::Filter { handle: TcHandle::AUTO_ASSIGN, .. }));
        Ok(chain)
    }
}

/// Makes the system call directly, as aya's query also opens each program, which needs
/// CAP_SYS_ADMIN.
fn tcx_programs(link: u32, side: TcAttachType) -> io::Result<Vec<Entry>> {
    #[repr(C)]
    #[derive(Default)]
    struct Query {
        link: u32,
        attach_type: u32,
        flags: [u32; 2],
        ids: u64,
        count: u32,
        /// The kernel writes the chain's revision here.
        rest: [u32; 9],
    }
    let mut ids = [0; MAX_TCX_PROGRAMS];
    let attach_type = if side == TcAttachType::Ingress { TCX_INGRESS } else { TCX_EGRESS };
    let (address, count) = (ids.as_mut_ptr() as u64, ids.len() as u32);
    let mut query = Query { link, attach_type, ids: address, count, ..Query::default() };
    // SAFETY: that is the layout of `bpf_attr` for this command, and `ids` has room for `count`.
    if unsafe { libc::syscall(libc::SYS_bpf, PROG_QUERY, &raw mut query, size_of::<Query>()) } != 0
    {
        return Err(io::Error::last_os_error());
    }
    Ok(ids.into_iter().take(query.count as usize).map(Entry::Tcx).collect())
}
