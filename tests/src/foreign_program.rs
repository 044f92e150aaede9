//! eBPF programs that play another project's, on a link of the calling thread's network namespace.

use std::ffi::CString;

use aya::Ebpf;
use aya::programs::tc::{self, NlOptions, TcAttach};
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType, Xdp, XdpMode};
use aya::util::KernelVersion;

#[must_use = "dropping it detaches it"]
pub struct ForeignProgram {
    _programs: Ebpf,
}

impl ForeignProgram {
    /// Attaches an XDP program that passes every packet.
    pub fn xdp(link: &str) -> Self {
        Self::attach(link, |programs, link| {
            let program: &mut Xdp = programs.program_mut("pass").unwrap().try_into()?;
            program.load()?;
            Ok(program.attach(&link, XdpMode::Driver).map(drop)?)
        })
    }

    /// Attaches a TC program that accepts every packet, ahead of the link's other programs. Before
    /// Linux 6.6 it uses the same priority as Cilium.
    pub fn tc_first(link: &str, side: TcAttachType) -> Self {
        Self::attach(link, |programs, link| {
            let how = if KernelVersion::current()? >= KernelVersion::new(6, 6, 0) {
                TcAttach::Tcx { attach_type: side, order: LinkOrder::first() }
            } else {
                // Adding the qdisc fails harmlessly if the link already has one.
                let _ = tc::qdisc_add_clsact(&link);
                let options = NlOptions { priority: 1, ..NlOptions::default() };
                TcAttach::Netlink { parent: side.into(), options }
            };
            let program: &mut SchedClassifier =
                programs.program_mut("accept").unwrap().try_into()?;
            program.load()?;
            Ok(program.attach(&link, how).map(drop)?)
        })
    }

    fn attach(link: &str, attach: impl FnOnce(&mut Ebpf, CString) -> anyhow::Result<()>) -> Self {
        let object = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/bench_rig.o"));
        let mut programs = Ebpf::load(object).expect("the object loads");
        let link = CString::new(link).expect("a name has no NUL");
        attach(&mut programs, link).expect("the program attaches");
        Self { _programs: programs }
    }
}
