//! `import`: `source` reads objects, a module for each project turns them into a `plan` with no
//! I/O, and `apply` writes it.

mod apply;
mod balancer;
mod cilium;
mod cozy_proxy;
mod fields;
mod kube_ovn;
mod metallb;
mod metallb_peers;
mod plan;
mod selectors;
mod source;

use std::path::PathBuf;

use anyhow::{Result, ensure};

use self::fields::Notes;
use self::plan::ImportPlan;
use self::source::Objects;
use crate::cluster::ConnectionFlags;
use crate::output::{Output, plain};

#[derive(clap::Args)]
pub struct Import {
    #[arg(ignore_case = true)]
    project: Project,
    /// Read saved YAML or JSON, and not the cluster. `-` is standard input. Repeat it for more
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Create the objects and name the claims, and do not print them
    #[arg(long)]
    apply: bool,
    /// MetalLB or Cilium no longer serves the addresses: give them straight to Lodestone's agents
    #[arg(long)]
    direct: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Project {
    Metallb,
    Cilium,
    KubeOvn,
    CozyProxy,
}

impl Import {
    pub async fn run(self, connection: &ConnectionFlags) -> Result<()> {
        let (kinds, translate): (&[_], fn(&Objects, &mut ImportPlan)) = match self.project {
            Project::Metallb => (&metallb::KINDS, metallb::translate),
            Project::Cilium => (&cilium::KINDS, cilium::translate),
            Project::KubeOvn => (&kube_ovn::KINDS, kube_ovn::translate),
            Project::CozyProxy => (&cozy_proxy::KINDS, cozy_proxy::translate),
        };
        let namespace = connection.namespace.as_deref().unwrap_or("default");
        let objects = match &self.files[..] {
            [] => Objects::from_cluster(&connection.open().await?, kinds).await?,
            files => Objects::from_files(files, kinds, namespace)?,
        };
        let notes = Notes::default();
        let mut plan = ImportPlan::new(&notes, namespace, self.direct);
        translate(&objects, &mut plan);
        let lines = notes.lines();
        if !lines.is_empty() {
            eprintln!("Not carried over, or left for you to do:");
            lines.iter().for_each(|line| eprintln!("  {}", plain(line)));
        }
        let manifests = plan.manifests();
        ensure!(
            !manifests.is_empty() || !lines.is_empty(),
            "there is nothing to import. It reads: {}",
            source::names(kinds)
        );
        if self.apply {
            return apply::apply(&connection.open().await?, &plan).await;
        }
        if self.output.is_json() {
            let list = serde_json::json!({"apiVersion": "v1", "kind": "List", "items": manifests});
            return self.output.print(&list, String::new);
        }
        let documents = manifests
            .iter()
            .map(|manifest| Ok(format!("---\n{}", serde_saphyr::to_string(manifest)?)));
        crate::output::say(documents.collect::<Result<String>>()?)
    }
}
