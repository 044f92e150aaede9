//! An image's file system. The same files always give the same bytes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use tar::{EntryType, Header};

use crate::process::command;

#[derive(Default)]
pub struct Layer {
    /// Sorted by path, which puts each directory ahead of what it holds.
    entries: BTreeMap<PathBuf, LayerEntry>,
}

enum LayerEntry {
    Dir { mode: u32 },
    Executable { source: PathBuf },
    Link { target: PathBuf },
}

impl Layer {
    /// Adds a program, and the loader and shared libraries that it needs.
    pub fn add_program(&mut self, path: impl Into<PathBuf>, source: &Path) -> Result<()> {
        self.add(path.into(), LayerEntry::Executable { source: source.to_owned() });
        for library in libraries(&ldd(source)?)? {
            self.add(
                library.trim_start_matches('/').into(),
                LayerEntry::Executable { source: library.into() },
            );
        }
        Ok(())
    }

    /// Adds a program that is copied out of the image, and so must need no loader or library.
    pub fn add_static_program(&mut self, path: impl Into<PathBuf>, source: &Path) -> Result<()> {
        let listing = ldd(source)?;
        let needs = libraries(&listing)?.join(", ");
        ensure!(needs.is_empty(), "{} must be static, but needs {needs}", source.display());
        self.add_program(path, source)
    }

    /// Adds the file `source`, or every file below it.
    pub fn add_tree(&mut self, path: impl Into<PathBuf>, source: &Path) -> Result<()> {
        let path = path.into();
        if source.is_dir() {
            for entry in fs::read_dir(source)? {
                let entry = entry?;
                self.add_tree(path.join(entry.file_name()), &entry.path())?;
            }
        } else {
            self.add(path, LayerEntry::Executable { source: source.to_owned() });
        }
        Ok(())
    }

    pub fn add_link(&mut self, path: impl Into<PathBuf>, target: impl Into<PathBuf>) {
        self.add(path.into(), LayerEntry::Link { target: target.into() });
    }

    /// Adds a directory that every user may write to.
    pub fn add_scratch_dir(&mut self, path: impl Into<PathBuf>) {
        self.add(path.into(), LayerEntry::Dir { mode: 0o1777 });
    }

    fn add(&mut self, path: PathBuf, entry: LayerEntry) {
        for dir in path.ancestors().skip(1).filter(|dir| !dir.as_os_str().is_empty()) {
            self.entries.entry(dir.to_owned()).or_insert(LayerEntry::Dir { mode: 0o755 });
        }
        self.entries.insert(path, entry);
    }

    pub fn to_tar(&self) -> Result<Vec<u8>> {
        let mut tar = tar::Builder::new(Vec::new());
        for (path, entry) in &self.entries {
            match entry {
                LayerEntry::Dir { mode } => {
                    tar.append_data(&mut header(EntryType::Directory, *mode, 0), path, io::empty())
                }
                LayerEntry::Link { target } => {
                    tar.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)
                }
                LayerEntry::Executable { source } => {
                    let bytes = fs::read(source)
                        .with_context(|| format!("cannot read {}", source.display()))?;
                    let mut header = header(EntryType::Regular, 0o755, bytes.len() as u64);
                    tar.append_data(&mut header, path, bytes.as_slice())
                }
            }?;
        }
        Ok(tar.into_inner()?)
    }
}

fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header
}

/// Returns the output of ldd. Its status is ignored, because it fails for a static program.
fn ldd(program: &Path) -> Result<String> {
    let output = command("ldd").arg(program).env_remove("LD_LIBRARY_PATH").output();
    Ok(String::from_utf8_lossy(&output.context("cannot run ldd")?.stdout).into_owned())
}

/// The files in the output of `ldd`.
fn libraries(listing: &str) -> Result<Vec<&str>> {
    if let Some(line) = listing.lines().find(|line| line.ends_with("not found")) {
        bail!("a shared library is missing: {}", line.trim());
    }
    Ok(listing.split_whitespace().filter(|word| word.starts_with('/')).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_include_the_loader_but_not_the_vdso() {
        let listing = "\tlinux-vdso.so.1 (0x7ffd)\n\tlibc.so.6 => /lib/libc.so.6 (0x7f2c)\n\
                       \t/lib64/ld-linux-x86-64.so.2 (0x7f2d)\n";
        assert_eq!(libraries(listing).unwrap(), ["/lib/libc.so.6", "/lib64/ld-linux-x86-64.so.2"]);
    }

    #[test]
    fn a_missing_library_is_an_error() {
        let error = libraries("\tlibz.so.1 => not found\n").unwrap_err();
        assert_eq!(error.to_string(), "a shared library is missing: libz.so.1 => not found");
    }

    #[test]
    fn a_program_with_a_loader_does_not_pass_for_static() {
        let this_test = std::env::current_exe().unwrap();
        let error = Layer::default().add_static_program("plugin", &this_test).unwrap_err();
        assert!(error.to_string().contains("must be static, but needs /"), "{error}");
    }

    #[test]
    fn directories_come_before_what_they_hold() {
        let mut layer = Layer::default();
        layer.add_link("usr/bin/sh", "busybox");
        let bytes = layer.to_tar().unwrap();
        let mut archive = tar::Archive::new(bytes.as_slice());
        let paths =
            archive.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().into_owned());
        assert_eq!(paths.collect::<Vec<_>>(), ["usr", "usr/bin", "usr/bin/sh"].map(PathBuf::from));
    }
}
