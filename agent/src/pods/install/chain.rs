//! Putting our hook at the end of the node's CNI chain, for a runtime that has no NRI 0.1.
//!
//! The CNI's own file is never edited: most CNIs write it afresh at each start. A drop-in lies
//! beside it, in a directory named after the network. An older runtime has none, and uses the first
//! file by name, so it gets a copy with our hook added, under a name that sorts just before the
//! original.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use lodestone_cni::{PLUGIN, Settings};
use serde_json::{Value, json};

use crate::status::faults::DIRECTORIES;
use crate::util::files;

const DROP_IN: &str = "99-lodestone.conf";
/// `-` sorts before the `.` of the original's extension.
const COPY: &str = "-lodestone.conflist";
const EXTENSIONS: [&str; 3] = ["conf", "conflist", "json"];

pub struct CniChain {
    conf_dir: PathBuf,
    bin_dir: PathBuf,
    /// The copy that was written last.
    copy: Option<PathBuf>,
    /// Whether another program has removed our copy. It would do so again, so we make no other.
    copy_was_removed: bool,
}

impl CniChain {
    pub fn new(conf_dir: PathBuf, bin_dir: PathBuf) -> Self {
        Self { conf_dir, bin_dir, copy: None, copy_was_removed: false }
    }

    pub fn join(&mut self, has_drop_ins: bool, hook: &[u8], settings: &Settings) -> Result<()> {
        self.copy_was_removed |= self.copy.take().is_some_and(|copy| !copy.exists());
        let Some(original) = self.original() else {
            self.keep_only(None)?;
            anyhow::bail!("cni.confDir has no CNI configuration. {DIRECTORIES}");
        };
        // An unreadable file is most likely being written, so our files stay as they are.
        let name = original.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let list = read_list(&original).context(name.clone())?;
        let first = list["plugins"][0]["type"].as_str().unwrap_or_default();
        // A chain that names a program which the runtime cannot find would stop every pod.
        let is_there = self.bin_dir.join(first).symlink_metadata().is_ok();
        ensure!(is_there, "cni.binDir does not have the CNI's own {first}. {DIRECTORIES}");
        files::replace(&self.bin_dir.join(PLUGIN), hook, 0o755)?;

        let mut ours = serde_json::to_value(settings)?;
        ours["type"] = PLUGIN.into();
        ours["capabilities"] = json!({"io.kubernetes.cri.pod-annotations": true});
        if has_drop_ins && name.ends_with(".conflist") && list["loadOnlyInlinedPlugins"] != true {
            let network = list["name"].as_str().filter(|name| !name.contains('/'));
            let path =
                self.conf_dir.join(network.context("the network has no name")?).join(DROP_IN);
            if !path.exists() {
                files::create_private_dir(path.parent().unwrap_or(&self.conf_dir))?;
                files::replace(&path, &serde_json::to_vec_pretty(&ours)?, 0o600)?;
                self.have_runtime_reload()?;
            }
            return self.keep_only(Some(&path));
        }
        if first.starts_with("multus") || self.copy_was_removed {
            self.keep_only(None)?;
            anyhow::bail!(
                "this runtime needs a copy of the CNI's configuration, which {first} does not \
                 allow. Use containerd 2.0 or later with cni.nri, or set Cilium's cni.exclusive=false \
                 and restart the agent"
            );
        }
        let mut copy = list;
        copy["plugins"].as_array_mut().context("`plugins` is not a list")?.push(ours);
        let stem = original.file_stem().unwrap_or_default().to_string_lossy();
        let path = self.conf_dir.join(format!("{stem}{COPY}"));
        files::replace(&path, &serde_json::to_vec_pretty(&copy)?, 0o600)?;
        self.keep_only(Some(&path))?;
        self.copy = Some(path);
        Ok(())
    }

    /// Removes our configuration. The binary stays, as a pod that is starting may still call it.
    pub fn leave(&mut self) -> Result<()> {
        self.copy = None;
        self.keep_only(None)
    }

    /// The configuration that the runtime would use if we were not there.
    fn original(&self) -> Option<PathBuf> {
        let is_theirs = |path: &PathBuf| {
            path.extension().is_some_and(|found| EXTENSIONS.iter().any(|known| found == *known))
                && !is_a_copy(path)
        };
        entries(&self.conf_dir).filter(|path| path.is_file()).filter(is_theirs).min()
    }

    /// Removes all our files but `kept`, including those that another program has renamed.
    fn keep_only(&self, kept: Option<&Path>) -> Result<()> {
        for path in entries(&self.conf_dir) {
            let drop_in = path.join(DROP_IN);
            if is_a_copy(&path) && kept != Some(&path) {
                files::remove(&path)?;
            } else if drop_in.exists() && kept != Some(&drop_in) {
                files::remove(&drop_in)?;
                // Removing fails harmlessly if the directory has someone else's drop-in.
                let _ = fs::remove_dir(&path);
                self.have_runtime_reload()?;
            }
        }
        Ok(())
    }

    /// Writes and removes a file in the top directory, as runtimes do not watch subdirectories and
    /// some react only to writes.
    fn have_runtime_reload(&self) -> Result<()> {
        let path = self.conf_dir.join(".lodestone");
        fs::write(&path, "\n")?;
        files::remove(&path)
    }
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn is_a_copy(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().contains(COPY))
}

/// A configuration of one plugin becomes a list of one.
fn read_list(path: &Path) -> Result<Value> {
    let original: Value = serde_json::from_slice(&fs::read(path)?)?;
    let version = original["cniVersion"].as_str().unwrap_or_default();
    ensure!(version >= "0.3", "CNI version {version:?} cannot chain plugins; use 0.3.0 or later");
    Ok(match original.get("plugins") {
        Some(_) => original,
        None => json!({"cniVersion": version, "name": original["name"], "plugins": [original]}),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PTP: &str = r#"{"cniVersion": "1.0.0", "name": "a", "plugins": [{"type": "ptp"}]}"#;
    const COPIED: [&str; 2] = ["10-a-lodestone.conflist ptp lodestone-cni", "10-a.conflist ptp"];

    struct FakeNode {
        chain: CniChain,
        dirs: [tempfile::TempDir; 2],
    }

    impl FakeNode {
        fn new() -> Self {
            let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
            for plugin in ["ptp", "multus"] {
                fs::write(dirs[1].path().join(plugin), "").unwrap();
            }
            let node =
                Self { chain: CniChain::new(dirs[0].path().into(), dirs[1].path().into()), dirs };
            node.write("10-a.conflist", PTP);
            node
        }

        fn path(&self, name: &str) -> PathBuf {
            self.dirs[0].path().join(name)
        }

        fn write(&self, name: &str, text: &str) {
            fs::write(self.path(name), text).unwrap();
        }

        fn join(&mut self, has_drop_ins: bool) -> Result<(), String> {
            let settings = Settings { state_dir: "/state".into(), maps_dir: "/maps".into() };
            self.chain.join(has_drop_ins, b"hook", &settings).map_err(|error| format!("{error:#}"))
        }

        /// Each file's name, followed by the types of its plugins.
        fn files(&self) -> Vec<String> {
            let describe = |path: PathBuf| {
                let text = fs::read(&path).unwrap_or_default();
                let list: Value = serde_json::from_slice(&text).unwrap_or_default();
                let plugins = list["plugins"].as_array().into_iter().flatten();
                let types = plugins.map(|plugin| plugin["type"].as_str().unwrap());
                let name = path.file_name().unwrap().to_str().unwrap();
                [name].into_iter().chain(types).collect::<Vec<_>>().join(" ")
            };
            let mut files: Vec<_> = entries(self.dirs[0].path()).map(describe).collect();
            files.sort();
            files
        }
    }

    #[test]
    fn the_copy_sorts_first_and_follows_the_original() {
        let mut node = FakeNode::new();
        node.join(false).unwrap();
        assert_eq!(node.files(), COPIED);

        node.write("10-a.conflist", r#"{"cniVersion": "#);
        node.join(false).unwrap_err();
        assert_eq!(node.files(), [COPIED[0], "10-a.conflist"], "while it is being rewritten");

        fs::remove_file(node.path("10-a.conflist")).unwrap();
        assert!(node.join(false).unwrap_err().contains("on k3s"));
        assert_eq!(node.files(), [""; 0]);
    }

    #[test]
    fn no_copy_is_made_beside_multus_or_after_another_program_has_taken_one_away() {
        let mut node = FakeNode::new();
        node.join(false).unwrap();
        node.write("00-multus.conf", r#"{"cniVersion": "0.3.1", "name": "m", "type": "multus"}"#);
        assert!(node.join(true).unwrap_err().contains("multus does not allow"));
        assert_eq!(node.files(), ["00-multus.conf", COPIED[1]]);

        let mut node = FakeNode::new();
        node.join(false).unwrap();
        let copy = node.path("10-a-lodestone.conflist");
        fs::rename(&copy, copy.with_added_extension("cilium_bak")).unwrap();
        for _ in 0..2 {
            assert!(node.join(false).unwrap_err().contains("cni.exclusive=false"));
            assert_eq!(node.files(), [COPIED[1]]);
        }
    }

    #[test]
    fn a_drop_in_takes_the_copys_place_and_leaves_nothing_behind() {
        let mut node = FakeNode::new();
        node.join(false).and_then(|()| node.join(true)).unwrap();
        assert_eq!(node.files(), [COPIED[1], "a"]);
        assert!(fs::read_to_string(node.path("a").join(DROP_IN)).unwrap().contains(PLUGIN));
        node.chain.leave().unwrap();
        assert_eq!(node.files(), [COPIED[1]]);
    }

    #[test]
    fn nothing_is_chained_unless_the_runtime_can_find_our_program() {
        let mut node = FakeNode::new();
        fs::remove_file(node.dirs[1].path().join("ptp")).unwrap();
        assert!(node.join(true).unwrap_err().contains("cni.binDir does not have"));
        assert_eq!(node.files(), [COPIED[1]]);
    }
}
