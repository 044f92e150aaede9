//! Installs our hook, so that the container runtime runs it for each new pod. The files are on the
//! node's disk, so the hook also runs after a reboot, before any agent does.
//!
//! NRI is preferred, as it touches none of the CNI's files. Other runtimes get a chained CNI
//! plugin.

mod chain;
mod nri;
mod runtime;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use lodestone_cni::{PLUGIN, Settings};

use self::chain::CniChain;
use self::runtime::Runtime;
use crate::status::faults::Fault;
use crate::util::files;

/// Where the runtime's directories are mounted.
#[derive(Clone, clap::Args)]
pub struct Directories {
    /// The runtime's CNI configurations. Without it, no pod gets an outbound identity.
    #[arg(long)]
    pub cni_conf_dir: Option<PathBuf>,
    #[arg(long, default_value = "/opt/cni/bin")]
    cni_bin_dir: PathBuf,
    /// The node's /etc/nri. Without it, the hook joins the CNI's chain.
    #[arg(long)]
    nri_conf_dir: Option<PathBuf>,
    #[arg(long, default_value = "/opt/nri/bin")]
    nri_bin_dir: PathBuf,
}

impl Directories {
    /// The configuration goes first, so that the runtime never calls a program that is gone.
    pub fn uninstall(&self) -> Result<()> {
        if let Some(conf_dir) = &self.nri_conf_dir {
            nri::set(conf_dir, None)?;
            files::remove(&self.nri_bin_dir.join(PLUGIN))?;
        }
        if let Some(conf_dir) = &self.cni_conf_dir {
            CniChain::new(conf_dir.clone(), self.cni_bin_dir.clone()).leave()?;
            files::remove(&self.cni_bin_dir.join(PLUGIN))?;
        }
        Ok(())
    }
}

pub struct Installer {
    directories: Directories,
    settings: Settings,
    chain: Option<CniChain>,
    /// The inputs of the last attempt to install. There is no new attempt until they change.
    tried: Option<(Option<Runtime>, bool)>,
    pub fault: Option<Fault>,
}

impl Installer {
    pub fn new(directories: Directories, settings: Settings) -> Self {
        let chain = directories.cni_conf_dir.clone();
        let chain = chain.map(|conf_dir| CniChain::new(conf_dir, directories.cni_bin_dir.clone()));
        let fault = chain.is_none().then_some(Fault::HookOff);
        Self { directories, settings, chain, tried: None, fault }
    }

    /// The directories in which another program's change may undo our work.
    pub fn watched(&self) -> impl Iterator<Item = &Path> {
        let Directories { cni_conf_dir, nri_conf_dir, nri_bin_dir, .. } = &self.directories;
        let nri = nri_conf_dir.iter().flat_map(move |conf_dir| [conf_dir, nri_bin_dir]);
        cni_conf_dir.iter().chain(nri).map(PathBuf::as_path)
    }

    pub fn try_again(&mut self) {
        self.tried = None;
    }

    /// `runtime` is the name and version that the kubelet reports, once that is known.
    /// `nri_is_ignored` says that the newest pod started without a call through NRI.
    pub fn update(&mut self, runtime: Option<&str>, nri_is_ignored: bool) {
        let inputs = (runtime.map(Runtime::of), nri_is_ignored);
        if self.chain.is_none() || self.tried.replace(inputs) == Some(inputs) {
            return;
        }
        let failure = self.install(inputs.0, nri_is_ignored).err();
        let fault = failure.map(|error| Fault::HookNotInstalled(format!("{error:#}")));
        if let Some(fault) = fault.as_ref().filter(|fault| self.fault.as_ref() != Some(fault)) {
            tracing::warn!("{fault}");
        }
        self.fault = fault;
    }

    fn install(&mut self, runtime: Option<Runtime>, nri_is_ignored: bool) -> Result<()> {
        let hook = env::current_exe()?.with_file_name(PLUGIN);
        let hook = fs::read(&hook).with_context(|| hook.display().to_string())?;
        let Directories { nri_conf_dir, nri_bin_dir, .. } = &self.directories;
        if let Some(conf_dir) = nri_conf_dir {
            files::replace(&nri_bin_dir.join(PLUGIN), &hook, 0o755)?;
            nri::set(conf_dir, Some(&self.settings))?;
        }
        // Until the runtime is known, the chain stays as an earlier agent left it.
        let (Some(runtime), Some(chain)) = (runtime, &mut self.chain) else { return Ok(()) };
        if nri_conf_dir.is_some() && runtime.has_nri && !nri_is_ignored {
            chain.leave()
        } else {
            chain.join(runtime.has_drop_ins, &hook, &self.settings)
        }
    }
}
