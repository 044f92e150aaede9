//! The directory in which the user supplies a real CNI's programs and manifests.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::lab::CNI_DIR_VARIABLE;

/// Returns the `project`'s part of `dir`, or an error that lists the `files` that it lacks.
pub(super) fn find(dir: Option<&Path>, project: &str, files: &[&str]) -> Result<PathBuf> {
    let dir = dir.with_context(|| {
        format!(
            "the lab runs {project} from files that you supply: name their directory with \
             --cni-dir or {CNI_DIR_VARIABLE}. docs/lab.md has its layout"
        )
    })?;
    let own = path::absolute(dir)?.join(project);
    let missing = Vec::from_iter(files.iter().copied().filter(|file| !own.join(file).is_file()));
    ensure!(
        missing.is_empty(),
        "{} lacks {}. docs/lab.md says where to copy each from",
        own.display(),
        missing.join(", ")
    );
    Ok(own)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workspace;

    #[test]
    fn every_missing_file_is_named_and_no_other() {
        let files = ["bin/one", "Cargo.toml", "bin/two"];
        let error = find(Some(workspace::root()), "xtask", &files).unwrap_err().to_string();
        assert!(error.contains("/xtask lacks bin/one, bin/two. "), "{error}");
    }

    #[test]
    fn both_ways_to_name_the_directory_are_offered() {
        let error = find(None, "cilium", &[]).unwrap_err().to_string();
        assert!(error.contains("--cni-dir or LODESTONE_CNI_DIR"), "{error}");
    }
}
