//! A directory in the OCI image layout that holds one image of one layer.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use oci_spec::image::{
    ANNOTATION_REF_NAME, ConfigBuilder, Descriptor, Digest, ImageConfigurationBuilder, ImageIndex,
    ImageIndexBuilder, ImageManifestBuilder, MediaType, OciLayoutBuilder, RootFsBuilder,
    SCHEMA_VERSION,
};

use crate::digest::sha256;
use crate::workspace;

/// The name of the lab's registry. `.test` is reserved, so it names nothing outside.
pub const REGISTRY: &str = "lodestone.test";

/// The name that containerd and Docker give an image when they load its archive.
const ANNOTATION_IMAGE_NAME: &str = "io.containerd.image.name";

pub struct Layout {
    dir: PathBuf,
}

impl Layout {
    pub(crate) fn at(dir: PathBuf) -> Self {
        Self { dir }
    }

    /// The directory of blobs, each named by its SHA-256 digest.
    pub fn blobs(&self) -> PathBuf {
        self.dir.join("blobs/sha256")
    }

    pub fn manifest_digest(&self) -> Result<Digest> {
        let index = ImageIndex::from_file(self.dir.join("index.json"))
            .with_context(|| format!("no image has been built in {}", self.dir.display()))?;
        Ok(index.manifests().first().context("the image has no manifest")?.digest().clone())
    }

    /// Packs the layout as an OCI archive.
    pub fn archive(&self, path: &Path) -> Result<()> {
        let mut tar = tar::Builder::new(File::create(path)?);
        tar.mode(tar::HeaderMode::Deterministic);
        tar.append_dir_all("", &self.dir)?;
        Ok(tar.finish()?)
    }

    pub(crate) fn write(
        &self,
        name: &str,
        tag: &str,
        command: Vec<String>,
        layer: &[u8],
    ) -> Result<()> {
        workspace::remove_dir(&self.dir)?;
        let layer = self.add_blob(MediaType::ImageLayer, layer)?;
        let process =
            ConfigBuilder::default().cmd(command).env(["PATH=/bin".to_owned()]).build()?;
        let rootfs = RootFsBuilder::default().diff_ids([layer.digest().to_string()]).build()?;
        let config = ImageConfigurationBuilder::default().config(process).rootfs(rootfs).build()?;
        let manifest = ImageManifestBuilder::default()
            .schema_version(SCHEMA_VERSION)
            .media_type(MediaType::ImageManifest)
            .config(self.add_blob(MediaType::ImageConfig, &serde_json::to_vec(&config)?)?)
            .layers([layer])
            .build()?;

        let mut manifest =
            self.add_blob(MediaType::ImageManifest, &serde_json::to_vec(&manifest)?)?;
        manifest.set_annotations(Some(HashMap::from([
            (ANNOTATION_REF_NAME.to_owned(), tag.to_owned()),
            (ANNOTATION_IMAGE_NAME.to_owned(), format!("{REGISTRY}/{name}:{tag}")),
        ])));
        let index = ImageIndexBuilder::default().schema_version(SCHEMA_VERSION);
        index.manifests([manifest]).build()?.to_file(self.dir.join("index.json"))?;
        let marker = OciLayoutBuilder::default().image_layout_version("1.0.0").build()?;
        Ok(marker.to_file(self.dir.join("oci-layout"))?)
    }

    fn add_blob(&self, media_type: MediaType, bytes: &[u8]) -> Result<Descriptor> {
        let hash = sha256(bytes);
        workspace::write(&self.blobs().join(&hash), bytes)?;
        let digest: Digest = format!("sha256:{hash}").parse()?;
        Ok(Descriptor::new(media_type, bytes.len() as u64, digest))
    }
}
