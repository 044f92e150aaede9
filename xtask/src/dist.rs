//! Packages Lodestone for installing on a cluster.

use std::fs;

use anyhow::Result;

use crate::cargo::Profile;
use crate::image::{self, Image};
use crate::lab::NAMESPACE;
use crate::process::{Run, command};
use crate::{plugin, progress, setup, workspace};

pub fn run() -> Result<()> {
    setup::run()?;
    let images = [Image::Lodestone, Image::Toolbox];
    let build = image::build(&images, Profile::Release, &[])?;

    progress::step("Packaging");
    let dist = workspace::root().join("target/dist");
    workspace::remove_dir(&dist)?;
    workspace::write(&dist.join("lodestone.yaml"), manifests()?)?;
    workspace::write(&dist.join("cleanup.yaml"), cleanup_manifests()?)?;
    plugin::install(&build, &dist)?;
    for image in images {
        image
            .layout(Profile::Release)
            .archive(&dist.join(format!("{}-image.tar", image.name())))?;
    }
    command("helm")
        .arg("package")
        .arg(workspace::chart())
        .arg("--destination")
        .arg(&dist)
        .read()?;

    for file in fs::read_dir(&dist)? {
        println!("{}", file?.path().display());
    }
    Ok(())
}

/// Renders the chart with its default values, after the namespace that Helm would have created.
pub fn manifests() -> Result<String> {
    let rendered = render("--no-hooks")?;
    Ok(format!(
        "apiVersion: v1
kind: Namespace
metadata:
  name: {NAMESPACE}
  labels:
    # The agent needs the node's network and its BPF file system.
    pod-security.kubernetes.io/enforce: privileged
{rendered}"
    ))
}

/// Renders the clean-up that Helm would run after an uninstall.
pub fn cleanup_manifests() -> Result<String> {
    render("--show-only=templates/uninstall.yaml")
}

fn render(part: &str) -> Result<String> {
    command("helm")
        .args(["template", "lodestone", part, "--namespace", NAMESPACE])
        .arg(workspace::chart())
        .read()
}
