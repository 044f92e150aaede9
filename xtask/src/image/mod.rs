//! The container images, built with no daemon into OCI layouts under `target/images/`.

mod layer;
mod layout;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

pub(crate) use self::layer::Layer;
pub use self::layout::{Layout, REGISTRY};
use crate::cargo::{Build, Profile};
use crate::process::{Run, command};
use crate::{plugin, progress, workspace};

const PRODUCT_BINARIES: &[&str] =
    &["lodestone-controller", "lodestone-agent", "lodestone-provisioner"];
/// The CNI plugin, which the agent copies from its image to the node.
const CNI_PLUGIN: &str = "lodestone-cni";
const TOOLBOX_BINARY: &str = "lodestone-toolbox";
/// The binary of the `ebpf` pod network. It is in no image: the lab copies it to its nodes.
pub const POD_NETWORK: &str = "lodestone-pod-network";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Image {
    /// The controller, its provisioners, the agent and its CNI plugin.
    Lodestone,
    /// busybox, and the server that scenarios talk to.
    Toolbox,
    /// The sandbox image, which holds a pod's namespaces open.
    Pause,
}

impl Image {
    pub fn name(self) -> &'static str {
        match self {
            Self::Lodestone => "lodestone",
            Self::Toolbox => "toolbox",
            Self::Pause => "pause",
        }
    }

    pub fn tag(self) -> &'static str {
        match self {
            Self::Lodestone => workspace::VERSION,
            Self::Toolbox | Self::Pause => "latest",
        }
    }

    pub fn reference(self) -> String {
        format!("{REGISTRY}/{}:{}", self.name(), self.tag())
    }

    /// The workspace's binaries that the image holds, each at its root.
    pub fn binaries(self) -> &'static [&'static str] {
        match self {
            Self::Lodestone => PRODUCT_BINARIES,
            Self::Toolbox => &[TOOLBOX_BINARY],
            Self::Pause => &[],
        }
    }

    pub fn layout(self, profile: Profile) -> Layout {
        Layout::at(workspace::root().join("target/images").join(profile.name()).join(self.name()))
    }

    fn write(self, build: &Build) -> Result<()> {
        let mut layer = Layer::default();
        for binary in self.binaries() {
            layer.add_program(binary, build.binary(binary)?)?;
        }
        let command = match self {
            Self::Lodestone => vec![format!("/{}", PRODUCT_BINARIES[0])],
            Self::Toolbox => vec![format!("/{TOOLBOX_BINARY}")],
            Self::Pause => vec!["sleep".to_owned(), i32::MAX.to_string()],
        };
        if self == Self::Lodestone {
            let plugin = Build::static_binary(build.profile, CNI_PLUGIN)?;
            layer.add_static_program(CNI_PLUGIN, plugin.binary(CNI_PLUGIN)?)?;
        } else {
            add_busybox(&mut layer)?;
        }
        self.layout(build.profile).write(self.name(), self.tag(), command, &layer.to_tar()?)
    }
}

/// Compiles what `images` hold, and the `extra` binaries with them, and writes the images.
pub fn build(images: &[Image], profile: Profile, extra: &[&str]) -> Result<Build> {
    let binaries =
        images.iter().flat_map(|image| image.binaries()).chain(extra).chain([&plugin::NAME]);
    let binaries: Vec<&str> =
        binaries.copied().chain(are_for_a_lab(images).then_some(POD_NETWORK)).collect();
    progress::step(format_args!("Building {} ({})", binaries.join(", "), profile.name()));
    let build = Build::binaries(profile, &binaries)?;
    write(images, &build)?;
    Ok(build)
}

/// Writes `images` from the binaries of a finished build, and puts its plugin on the lab's `PATH`.
pub fn write(images: &[Image], build: &Build) -> Result<()> {
    progress::step("Writing images");
    plugin::install(build, &workspace::plugin_dir())?;
    images.iter().try_for_each(|image| image.write(build))?;
    if are_for_a_lab(images) {
        fs::copy(build.binary(POD_NETWORK)?, pod_network(build.profile))?;
    }
    Ok(())
}

/// Whether the images are for a lab, which alone needs our pause image.
fn are_for_a_lab(images: &[Image]) -> bool {
    images.contains(&Image::Pause)
}

/// Where the binary of the `ebpf` pod network is, beside the images that it was built with.
pub fn pod_network(profile: Profile) -> PathBuf {
    workspace::root().join("target/images").join(profile.name()).join(POD_NETWORK)
}

pub(crate) fn add_busybox(layer: &mut Layer) -> Result<()> {
    let busybox = workspace::find_program("busybox").context("install busybox")?;
    layer.add_program("bin/busybox", &busybox)?;
    for applet in command(&busybox).arg("--list").read()?.lines().filter(|name| *name != "busybox")
    {
        layer.add_link(format!("bin/{applet}"), "busybox");
    }
    layer.add_scratch_dir("tmp");
    Ok(())
}
