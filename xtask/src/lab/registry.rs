//! The registry that nodes pull from: static files, served by busybox on `control`.
//!
//! Importing images into each node is not enough, because the kubelet always pulls an untagged
//! image.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::daemon::Daemon;
use super::{Family, Host, Options};
use crate::image::{Layer, Layout, REGISTRY};
use crate::workspace;

/// A manifest must come with its media type, and httpd picks that by file name. So each manifest's
/// URL is a directory, and the manifest is its index page.
const HTTPD_CONF: &str = "I:manifest.json\n.json:application/vnd.oci.image.manifest.v1+json\n";

pub(super) fn address() -> String {
    format!("{}:5000", Host::Control.address(Family::V4))
}

fn root() -> PathBuf {
    Host::Control.dir().join("registry")
}

pub(super) fn start(options: &Options) -> Result<()> {
    let root = root();
    for image in options.images() {
        publish(image.name(), image.tag(), &image.layout(options.profile()))?;
    }
    let conf = root.join("httpd.conf");
    workspace::write(&conf, HTTPD_CONF)?;
    let mut httpd = Host::Control.command("busybox");
    httpd.args(["httpd", "-f", "-p", &address(), "-h"]).arg(&root).arg("-c").arg(conf);
    Daemon::new(Host::Control, "registry").start(&mut httpd)
}

/// Publishes an image that only this lab has, and returns its reference. The image has no default
/// command.
pub(super) fn add(name: &str, layer: &Layer) -> Result<String> {
    let (dir, tag) = (Host::Control.dir().join("image"), "supplied");
    let layout = Layout::at(dir.clone());
    layout.write(name, tag, Vec::new(), &layer.to_tar()?)?;
    publish(name, tag, &layout)?;
    workspace::remove_dir(&dir)?;
    Ok(format!("{REGISTRY}/{name}:{tag}"))
}

/// Copies the image, so that a later build does not change it under the lab.
fn publish(name: &str, tag: &str, layout: &Layout) -> Result<()> {
    let repository = root().join("v2").join(name);
    let digest = layout.manifest_digest()?;
    let manifest = fs::read(layout.blobs().join(digest.digest()))?;
    for reference in [tag, digest.as_ref()] {
        workspace::write(
            &repository.join("manifests").join(reference).join("manifest.json"),
            &manifest,
        )?;
    }
    fs::create_dir_all(repository.join("blobs"))?;
    for blob in fs::read_dir(layout.blobs())? {
        let blob = blob?;
        fs::copy(
            blob.path(),
            repository.join(format!("blobs/sha256:{}", blob.file_name().display())),
        )?;
    }
    Ok(())
}
