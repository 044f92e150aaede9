//! The CNI configuration file. Others are renamed out of the way, as Cilium's `cni.exclusive` does.

use std::convert::Infallible;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use inotify::{Inotify, WatchMask};
use serde_json::json;

use crate::DaemonOptions;

const FILE: &str = "05-pod-network.conflist";
const EXTENSIONS: [&str; 3] = ["conf", "conflist", "json"];

pub fn keep_exclusive(options: &DaemonOptions) -> Result<Infallible> {
    let (dir, contents) = (&options.conf_dir, contents(options));
    fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
    let mut inotify = Inotify::init()?;
    let changes = WatchMask::CREATE | WatchMask::CLOSE_WRITE | WatchMask::MOVE | WatchMask::DELETE;
    inotify.watches().add(dir, changes)?;
    loop {
        if !fs::read(dir.join(FILE)).is_ok_and(|found| found == contents.as_bytes()) {
            // The runtime must never read half a file.
            let new = dir.join(FILE).with_added_extension("new");
            fs::write(&new, &contents)?;
            fs::rename(new, dir.join(FILE))?;
        }
        rename_others(dir)?;
        inotify.read_events_blocking(&mut [0; 4096])?;
    }
}

fn rename_others(dir: &Path) -> Result<()> {
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        let is_read = path.extension().is_some_and(|found| EXTENSIONS.iter().any(|e| found == *e));
        if is_read && !path.ends_with(FILE) && !path.is_dir() {
            // The file's owner may have removed it meanwhile.
            match fs::rename(&path, path.with_added_extension("bak")) {
                Ok(()) => eprintln!("renamed {}", path.display()),
                Err(error) => eprintln!("cannot rename {}: {error}", path.display()),
            }
        }
    }
    Ok(())
}

fn contents(options: &DaemonOptions) -> String {
    let ranges: Vec<_> =
        options.pods.iter().map(|range| json!([{"subnet": range.to_string()}])).collect();
    let plugin = json!({
        "type": env!("CARGO_PKG_NAME"),
        "mtu": options.mtu,
        "ipam": {
            "type": "host-local",
            "ranges": ranges,
            "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
        },
    });
    json!({"cniVersion": "1.0.0", "name": "pod-network", "plugins": [plugin]}).to_string()
}
