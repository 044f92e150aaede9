//! Real Multus, from its own manifests, in front of the lab's `ptp` network.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::agents::Agents;
use super::supplied;
use crate::image::Layer;
use crate::lab::control_plane::kubectl;
use crate::lab::{Host, MultusMode, Options, on_disk, registry};
use crate::process::{Run, wait_until};
use crate::workspace::{self, entries, file_name};

pub(super) const AGENTS: Agents = Agents { daemon_set: "kube-multus-ds", selector: "name=multus" };

impl MultusMode {
    /// The manifest of Multus, which includes the NetworkAttachmentDefinition CRD.
    fn manifest(self) -> &'static str {
        match self {
            Self::Thick => "deployments/multus-daemonset-thick.yml",
            Self::Thin => "deployments/multus-daemonset.yml",
        }
    }

    fn programs(self) -> [&'static str; 4] {
        match self {
            Self::Thick => {
                ["bin/install_multus", "bin/passthru", "bin/multus-daemon", "bin/multus-shim"]
            }
            Self::Thin => {
                ["bin/install_multus", "bin/passthru", "bin/multus", "bin/thin_entrypoint"]
            }
        }
    }
}

pub fn files(options: &Options) -> Result<PathBuf> {
    let mode = options.multus_mode;
    let needed = [&mode.programs()[..], &[mode.manifest()]].concat();
    supplied::find(options.cni_dir.as_deref(), "multus", &needed)
}

pub(super) fn install(options: &Options) -> Result<()> {
    let (dir, mode) = (files(options)?, options.multus_mode);
    let mut layer = Layer::default();
    for program in mode.programs() {
        // The manifests name some programs by the first path, and some by the second.
        let path = format!("usr/src/multus-cni/{program}");
        layer.add_program(&path, &dir.join(program))?;
        layer.add_link(program.trim_start_matches("bin/"), path);
    }
    // The daemon looks its user up, to check that it is root.
    let passwd = Host::Control.dir().join("passwd");
    workspace::write(&passwd, "root:x:0:0::/:\n")?;
    layer.add_tree("etc/passwd", &passwd)?;
    layer.add_scratch_dir("run");
    layer.add_link("var/run", "../run");
    let image = registry::add("multus", &layer)?;
    let manifest = with_image(&fs::read_to_string(dir.join(mode.manifest()))?, &image);
    kubectl().args(["apply", "--filename=-"]).feed(&manifest).map(drop)
}

fn with_image(manifest: &str, image: &str) -> String {
    let replace = |line: &str| match line.split_once("image: ") {
        Some((indent, _)) if indent.trim_matches([' ', '-']).is_empty() => {
            format!("{indent}image: {image}\n")
        }
        _ => format!("{line}\n"),
    };
    manifest.lines().map(replace).collect()
}

/// Waits for Multus's configuration file. Its pods have no readiness probe, and a pod that starts
/// before the file exists would bypass Multus.
pub(super) fn wait_until_ready(options: &Options) -> Result<()> {
    AGENTS.wait_for_rollout()?;
    wait_until("Multus has written its configuration", || {
        Ok(options.node_hosts().all(|node| {
            let files = entries(&on_disk(node, "/etc/cni/net.d"));
            files.iter().any(|file| file_name(file).starts_with("00-multus.conf"))
        }))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_images_are_replaced() {
        assert_eq!(
            with_image("# image: a\n- image: b:1\n  name: c\n  image: d\n", "ours"),
            "# image: a\n- image: ours\n  name: c\n  image: ours\n"
        );
    }
}
