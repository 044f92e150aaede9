//! The user's cache, in which each tool or kernel is installed once.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::digest::sha256;
use crate::workspace;

/// The directory for downloaded tools and kernels, which all checkouts share.
pub fn cache_dir() -> Result<PathBuf> {
    let configured = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let base = configured
        .filter(|dir| dir.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("set HOME or XDG_CACHE_HOME: tools are cached there")?;
    Ok(base.join("lodestone"))
}

/// Fills a directory of the cache unless a run has finished doing so. Each recipe has its own
/// directory, so checkouts with different pins do not disturb each other.
pub fn install_once(
    cache: &Path,
    name: &str,
    recipe: &str,
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let dir = cache.join(format!("{name}-{}", &sha256(recipe.as_bytes())[..8]));
    let finished = dir.join(".installed");
    if !finished.exists() {
        workspace::remove_dir(&dir)?;
        install(&dir)?;
        workspace::write(&finished, recipe)?;
    }
    Ok(dir)
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn an_install_is_repeated_only_if_it_failed_or_its_recipe_changed() {
        let cache = env::temp_dir().join(format!("lodestone-setup-{}", std::process::id()));
        let fail = |dir: &Path| {
            workspace::write(&dir.join("half"), "")?;
            bail!("the download broke off")
        };
        assert!(install_once(&cache, "tool", "1.0", fail).is_err());

        let dir = install_once(&cache, "tool", "1.0", |_| Ok(())).unwrap();
        assert!(!dir.join("half").exists());
        assert_eq!(install_once(&cache, "tool", "1.0", fail).unwrap(), dir);
        assert!(install_once(&cache, "tool", "2.0", fail).is_err());
        workspace::remove_dir(&cache).unwrap();
    }
}
