//! The eBPF programs, by name.

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::{SchedClassifier, Xdp};

pub const XDP_INGRESS: &str = "xdp_ingress";
pub const TC_INGRESS: &str = "tc_ingress";
pub const TC_EGRESS: &str = "tc_egress";
pub const TC_FROM_POD: &str = "tc_from_pod";
pub const TC_TO_POD: &str = "tc_to_pod";

pub fn xdp(programs: &mut Ebpf) -> Result<&mut Xdp> {
    Ok(programs.program_mut(XDP_INGRESS).context(XDP_INGRESS)?.try_into()?)
}

pub fn classifier<'a>(
    programs: &'a mut Ebpf,
    name: &'static str,
) -> Result<&'a mut SchedClassifier> {
    Ok(programs.program_mut(name).context(name)?.try_into()?)
}
