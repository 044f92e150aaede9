//! Cilium's two images, put together again from the files that the user copied out of them.

use std::path::Path;

use anyhow::{Context, Result};

use crate::image::{Layer, add_busybox};
use crate::lab::registry;
use crate::workspace::{self, entries, file_name};

/// Each supplied file, and where the chart or the agent looks for it.
const AGENT: [(&str, &str); 8] = [
    ("bin/cilium-agent", "bin/cilium-agent"),
    ("bin/cilium-cni", "opt/cni/bin/cilium-cni"),
    ("bin/cilium-dbg", "bin/cilium-dbg"),
    ("bin/cilium-health-responder", "bin/cilium-health-responder"),
    ("bin/clang", "bin/clang"),
    ("bin/cni-uninstall.sh", "cni-uninstall.sh"),
    ("bin/init-container.sh", "init-container.sh"),
    ("bin/install-plugin.sh", "install-plugin.sh"),
];
const OPERATOR: &str = "bin/cilium-operator-generic";

/// Programs that come from the machine, so that the agent writes iptables rules that the lab can
/// read.
const SYSTEM_PROGRAMS: [&str; 9] = [
    "bash",
    "ip",
    "ipset",
    "iptables",
    "iptables-restore",
    "iptables-save",
    "ip6tables",
    "ip6tables-restore",
    "ip6tables-save",
];

/// Where distributions keep the matches and targets that iptables loads as it runs.
const XTABLES_DIRS: [&str; 3] =
    ["usr/lib/x86_64-linux-gnu/xtables", "usr/lib64/xtables", "usr/lib/xtables"];

/// The supplied programs that the images hold.
pub(super) fn programs() -> impl Iterator<Item = &'static str> {
    AGENT.into_iter().map(|(supplied, _)| supplied).chain([OPERATOR])
}

/// Returns the image's reference.
pub(super) fn agent(dir: &Path) -> Result<String> {
    let mut layer = Layer::default();
    add_busybox(&mut layer)?;
    for program in SYSTEM_PROGRAMS {
        let source = workspace::find_program(program)
            .with_context(|| format!("install {program}: Cilium's agent runs it"))?;
        layer.add_program(format!("bin/{program}"), &source)?;
    }
    for xtables in XTABLES_DIRS {
        for extension in entries(&Path::new("/").join(xtables)) {
            layer.add_program(Path::new(xtables).join(file_name(&extension)), &extension)?;
        }
    }
    for (supplied, path) in AGENT {
        layer.add_program(path, &dir.join(supplied))?;
    }
    layer.add_tree("var/lib/cilium/bpf", &dir.join("bpf"))?;
    layer.add_scratch_dir("run");
    layer.add_link("var/run", "../run");
    registry::add("cilium", &layer)
}

/// Returns the image's reference.
pub(super) fn operator(dir: &Path) -> Result<String> {
    let mut layer = Layer::default();
    layer.add_program(OPERATOR, &dir.join(OPERATOR))?;
    registry::add("cilium-operator", &layer)
}
