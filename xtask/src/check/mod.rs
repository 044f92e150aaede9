//! `cargo xtask test`: every check, or one part of them.

mod lint;
mod scenarios;
mod suites;

use std::path::PathBuf;
use std::thread;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use self::suites::{NEED_ROOT, NODE_TESTS, PACKET_TESTS, ROUTER_TESTS};
use crate::cargo::Build;
use crate::lab::{CNI_DIR_VARIABLE, Options};
use crate::process::{Run, command};
use crate::{image, progress, session, setup};

/// When this is set, a failed scenario leaves its objects and its disturbances in place.
pub const KEEP_VARIABLE: &str = "LODESTONE_KEEP";

#[derive(Args)]
pub struct Selection {
    /// The part to run; without it, all but `cilium` and `multus`
    part: Option<Part>,
    /// Run only the tests whose names contain one of these
    names: Vec<String>,
    /// With a part that needs a lab: use the one that is running, and leave what a failed scenario
    /// made in place
    #[arg(long)]
    keep: bool,
    /// For `cilium` and `multus`: the directory that holds their own files
    #[arg(long, value_name = "DIR", env = CNI_DIR_VARIABLE)]
    cni_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// `lint`, `unit` and `packets` together
    Quick,
    /// rustfmt, Clippy, helm lint, ShellCheck, actionlint and the alerts' tests
    Lint,
    /// Tests that need neither root nor a cluster
    Unit,
    /// The packet and node tests again, in QEMU on Debian's 6.1 and 6.12 kernels
    Kernels,
    /// The eBPF programs, run in the kernel
    Packets,
    /// The agent on real links, with no cluster
    Node,
    /// BGP and BFD against BIRD, FRR and GoBGP, with no cluster
    Routers,
    /// Scenarios in the default lab
    Cluster,
    /// The pod network, outbound and main story scenarios again, in a lab for each other CNI
    Cni,
    /// Scenarios on nodes with separate management and public links
    Split,
    /// Scenarios on a routed fabric
    Bgp,
    /// Scenarios beside real Cilium, in a lab for each of its modes; runs only by name
    Cilium,
    /// Scenarios beside real Multus, thick and thin; runs only by name
    Multus,
}

pub fn run(Selection { part, names, keep, cni_dir }: &Selection) -> Result<()> {
    ensure!(
        !keep || part.is_some_and(Part::needs_a_lab),
        "--keep goes with a part that needs a lab"
    );
    // Ahead of the builds, so that a missing file is reported at once.
    let labs = scenarios::choose(part.map_or(&[], Part::labs), *keep, cni_dir.as_deref())?;
    setup::for_tests()?;
    let failed = match part {
        Some(Part::Quick) => {
            ensure!(names.is_empty(), "`quick` takes no test names");
            run_quick()?
        }
        Some(part) => {
            let outcome = part.build(*keep).and_then(|build| part.run(&build, &labs, names, *keep));
            Vec::from_iter(part.failure(outcome))
        }
        None => run_all()?,
    };
    ensure!(failed.is_empty(), "these parts failed: {}", failed.join(", "));
    progress::step("All checks passed");
    Ok(())
}

/// Returns the parts that failed, as one that does must not hide the others' results.
///
/// Labs run one after another, and leave the CPU idle about half of the time. The other parts run
/// beside them.
fn run_all() -> Result<Vec<String>> {
    use Part::*;

    progress::step("Building");
    let build = Cluster.build(false)?;
    let run = |part: Part| {
        let labs = scenarios::choose(part.labs(), false, None);
        part.failure(labs.and_then(|labs| part.run(&build, &labs, &[], false)))
    };
    // No time-out in these parts depends on how busy the machine is.
    let computing = [Packets, Unit, Lint, Kernels];
    Ok(beside(&computing, Priority::Lowest, || {
        // These two keep time with routers and peers, so they share the machine with the quietest lab.
        let mut failed = beside(&[Routers, Node], Priority::Normal, || Vec::from_iter(run(Split)));
        failed.extend([Cluster, Cni, Bgp].into_iter().filter_map(run));
        failed
    }))
}

/// Builds once, and then runs the linters beside the tests.
fn run_quick() -> Result<Vec<String>> {
    let build = Build::everything()?;
    let run = |part: Part| part.failure(part.run(&build, &[], &[], false));
    let tests = || [Part::Packets, Part::Unit].into_iter().filter_map(run).collect();
    Ok(beside(&[Part::Lint], Priority::Normal, tests))
}

#[derive(Clone, Copy)]
enum Priority {
    Normal = 0,
    Lowest = 19,
}

/// Runs `parts` in turn while `work` runs, and prints their output afterwards. Like `work`, it returns
/// the names of the parts that failed.
fn beside(parts: &[Part], priority: Priority, work: impl FnOnce() -> Vec<String>) -> Vec<String> {
    thread::scope(|scope| {
        let apart =
            scope.spawn(|| Vec::from_iter(parts.iter().map(|part| part.run_apart(priority))));
        let mut failed = work();
        for (part, outcome) in parts.iter().zip(apart.join().expect("it does not panic")) {
            progress::step(format_args!("Checked meanwhile: {}", part.name()));
            failed.extend(part.failure(outcome.map(|output| print!("{output}"))));
        }
        failed
    })
}

impl Part {
    fn name(self) -> String {
        self.to_possible_value().expect("no part is hidden").get_name().to_owned()
    }

    fn labs(self) -> &'static [scenarios::LabPlan] {
        match self {
            Self::Cluster => scenarios::DEFAULT,
            Self::Cni => scenarios::OTHER_CNIS,
            Self::Split => scenarios::SPLIT,
            Self::Bgp => scenarios::BGP,
            Self::Cilium => scenarios::CILIUM,
            Self::Multus => scenarios::MULTUS,
            _ => &[],
        }
    }

    fn needs_a_lab(self) -> bool {
        !self.labs().is_empty()
    }

    fn failure(self, outcome: Result<()>) -> Option<String> {
        outcome.err().inspect(|error| eprintln!("error: {error:#}")).map(|_| self.name())
    }

    fn build(self, keep: bool) -> Result<Build> {
        let build = match self {
            Self::Lint => Build::nothing(),
            Self::Packets => Build::suites(&[PACKET_TESTS])?,
            Self::Node => Build::suites(&[NODE_TESTS])?,
            Self::Kernels => Build::suites(&[PACKET_TESTS, NODE_TESTS])?,
            Self::Routers => Build::suites(&[ROUTER_TESTS])?,
            Self::Quick | Self::Unit => Build::everything()?,
            _ => Build::binaries_and_suites(&NEED_ROOT)?,
        };
        if self.needs_a_lab() && !keep {
            image::write(Options::default().images(), &build)?;
        }
        Ok(build)
    }

    fn run(
        self,
        build: &Build,
        labs: &[scenarios::ChosenLab],
        names: &[String],
        keep: bool,
    ) -> Result<()> {
        progress::step(format_args!("Checking: {}", self.name()));
        match self {
            Self::Quick => unreachable!("it only stands for other parts"),
            Self::Lint => lint::run(names),
            Self::Unit => suites::unit(build, names),
            Self::Kernels => suites::in_guests(build, names),
            Self::Packets => suites::packets(build, names),
            Self::Node => suites::node(build, names),
            Self::Routers => suites::routers(build, names),
            Self::Cluster | Self::Cni | Self::Split | Self::Bgp | Self::Cilium | Self::Multus => {
                scenarios::run(labs, build, names, keep)
            }
        }
    }

    /// Runs the part in a process of its own, and returns what it printed.
    fn run_apart(self, priority: Priority) -> Result<String> {
        // Where the kernel shares the CPU among sessions, `nice` counts only within one.
        let script = r#"echo "$0" 2>/dev/null >/proc/self/autogroup; exec nice -n"$0" "$@""#;
        let mut apart = command("setsid");
        apart.args(["--wait", "sh", "-c", script, &(priority as u8).to_string()]);
        apart.arg(session::xtask_path()?).args(["test", &self.name()]).read()
    }
}
