//! Our entry in containerd's list of NRI 0.1 plugins. containerd reads the list anew for each pod.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use lodestone_cni::{PLUGIN, Settings};
use serde_json::{Value, json};

use crate::util::files;

const LIST: &str = "conf.json";

/// Puts our entry in the list, or with no `settings` takes it out. Others' entries stay.
pub fn set(conf_dir: &Path, settings: Option<&Settings>) -> Result<()> {
    let path = conf_dir.join(LIST);
    let before: Value = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => json!({"version": "0.1"}),
        read => serde_json::from_slice(&read?).with_context(|| path.display().to_string())?,
    };
    let mut plugins = before["plugins"].as_array().cloned().unwrap_or_default();
    plugins.retain(|plugin| plugin["type"] != PLUGIN);
    plugins.extend(settings.map(|settings| json!({"type": PLUGIN, "conf": settings})));
    if plugins.is_empty() {
        return files::remove(&path);
    }
    let list = json!({"version": before["version"], "plugins": plugins});
    if list == before { Ok(()) } else { files::replace(&path, &serde_json::to_vec(&list)?, 0o644) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn others_plugins_stay_and_a_list_of_our_own_goes() {
        let dir = tempfile::tempdir().unwrap();
        let (dir, path) = (dir.path(), dir.path().join(LIST));
        let settings = Settings { state_dir: "/state".into(), maps_dir: "/maps".into() };
        let read = || serde_json::from_slice::<Value>(&fs::read(&path).unwrap()).unwrap();
        set(dir, Some(&settings)).and_then(|()| set(dir, None)).unwrap();
        assert!(!path.exists());

        let theirs = json!({"version": "0.1", "plugins": [{"type": "pin-cpus"}]});
        fs::write(&path, theirs.to_string()).unwrap();
        set(dir, Some(&settings)).and_then(|()| set(dir, Some(&settings))).unwrap();
        let ours = json!({"type": PLUGIN, "conf": {"stateDir": "/state", "mapsDir": "/maps"}});
        assert_eq!(read()["plugins"], json!([theirs["plugins"][0], ours]));
        set(dir, None).unwrap();
        assert_eq!(read(), theirs);
    }
}
