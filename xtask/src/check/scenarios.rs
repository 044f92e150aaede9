//! Which scenarios run in which lab.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{self, Stdio};

use anyhow::{Result, ensure};
use clap::{Args, Command, FromArgMatches};

use super::KEEP_VARIABLE;
use super::suites::{ROUTED_SCENARIOS, SCENARIOS, as_root_in, listed};
use crate::cargo::Build;
use crate::lab::{self, Options};
use crate::progress;
use crate::session::LabGuard;

/// The flags of a lab, and what runs in it.
pub struct LabPlan {
    flags: &'static [&'static str],
    suites: &'static [Suite],
}

/// A suite, its filters, and the names that it must skip in one lab.
type Suite = (&'static str, &'static [&'static str], &'static [&'static str]);

/// A lab that is to run, with all of its flags.
pub struct ChosenLab {
    lab: &'static LabPlan,
    flags: Vec<String>,
}

/// Scenarios take turns by themselves, and all must be waiting for those that can share the lab to
/// run together. See `Scenario::start`.
const ALL_AT_ONCE: &str = "--test-threads=1000";

const SPLIT_ONLY: &[&str] = &["split::"];
/// The scenarios that need a lab of their own kind.
const SPECIAL: &[&str] = &["split::", "cilium::"];
const WITH_EACH_CNI: &[&str] = &[
    "pod_network::",
    "outbound::",
    "identity_paths::",
    "inside::",
    "fast_path::",
    "story::in_xdp_with_kube_proxy",
    "story::in_tc_with_kube_proxy",
];
/// Each lab skips the story that does not fit it.
const BESIDE_REAL_CNIS: &[&str] = &[
    "pod_network::",
    "outbound::",
    "identity_paths::",
    "inside::",
    "cilium::",
    "delegated::an_annotated",
    "story::in_xdp_with_kube_proxy",
    "story::in_xdp_without_kube_proxy",
    "leaks::a_pod_whose",
    "agents::",
    "failover::",
];
/// A CNI that routes in eBPF sends no packet through the forward chain, and gets no flow offload.
const NEED_NETFILTER: [&str; 2] = ["a_forward_chain_deny_rule", "fast_path::"];
/// Cilium drops these by default, with or without us.
const OTHER_PROTOCOLS: &str = "gre_and_esp";
const WITH_BGP: &[&str] = &[
    "one_to_one::",
    "identities::",
    "monitoring::",
    "story::in_xdp_with_kube_proxy",
    "story::in_tc_with_kube_proxy",
];

pub const DEFAULT: &[LabPlan] = &[LabPlan { flags: &[], suites: &[(SCENARIOS, &[], SPECIAL)] }];
pub const OTHER_CNIS: &[LabPlan] = &[
    LabPlan {
        flags: &["--cni=vxlan", "--proxy-mode=iptables"],
        suites: &[(SCENARIOS, WITH_EACH_CNI, SPECIAL)],
    },
    LabPlan {
        flags: &["--cni=ebpf"],
        suites: &[(SCENARIOS, WITH_EACH_CNI, &["split::", NEED_NETFILTER[0], NEED_NETFILTER[1]])],
    },
];
pub const SPLIT: &[LabPlan] =
    &[LabPlan { flags: &["--fabric=split"], suites: &[(SCENARIOS, SPLIT_ONLY, &[])] }];
pub const BGP: &[LabPlan] = &[LabPlan {
    flags: &["--fabric=bgp"],
    suites: &[(SCENARIOS, WITH_BGP, SPLIT_ONLY), (ROUTED_SCENARIOS, &[], &[])],
}];

pub const CILIUM: &[LabPlan] = &[
    LabPlan {
        flags: &["--cni=cilium"],
        suites: &[(SCENARIOS, BESIDE_REAL_CNIS, &["_without_kube_proxy", OTHER_PROTOCOLS])],
    },
    LabPlan {
        flags: &["--cni=cilium", "--cilium-mode=ebpf"],
        suites: &[(
            SCENARIOS,
            BESIDE_REAL_CNIS,
            &["_with_kube_proxy", OTHER_PROTOCOLS, NEED_NETFILTER[0]],
        )],
    },
    LabPlan {
        flags: &[
            "--cni=cilium",
            "--cilium-mode=native",
            // Helm would make a boolean of `true`, and the chart needs text.
            "--cni-set=extraConfig.enable-extended-ip-protocols=t",
        ],
        suites: &[(SCENARIOS, BESIDE_REAL_CNIS, &["_without_kube_proxy"])],
    },
];
pub const MULTUS: &[LabPlan] = &[
    LabPlan { flags: &["--cni=multus"], suites: BESIDE_MULTUS },
    LabPlan { flags: &["--cni=multus", "--multus-mode=thin"], suites: BESIDE_MULTUS },
];
const BESIDE_MULTUS: &[Suite] =
    &[(SCENARIOS, BESIDE_REAL_CNIS, &["_without_kube_proxy", "cilium::"])];

/// Checks that each of `labs` can start. With `keep`, the running lab stands for the one with its
/// pod network, or else for the first.
pub fn choose(
    labs: &'static [LabPlan],
    keep: bool,
    cni_dir: Option<&Path>,
) -> Result<Vec<ChosenLab>> {
    let cni_dir = cni_dir.map(|dir| format!("--cni-dir={}", dir.display()));
    let mut chosen = Vec::new();
    for lab in labs {
        let flags = lab.flags.iter().map(|flag| flag.to_string()).chain(cni_dir.clone());
        let flags = Vec::from_iter(flags);
        let parser = Options::augment_args(Command::new("up").no_binary_name(true));
        let options = Options::from_arg_matches(&parser.try_get_matches_from(&flags)?)?;
        chosen.push((ChosenLab { lab, flags }, options));
    }
    if !keep {
        return chosen.into_iter().map(|(lab, options)| options.checked().map(|_| lab)).collect();
    }
    let running = lab::Lab::running_options()?;
    let network = |options: &Options| (options.cni, options.cilium_mode, options.multus_mode);
    let same = chosen.iter().position(|(_, options)| network(options) == network(&running));
    let (lab, options) = chosen.swap_remove(same.unwrap_or(0));
    ensure!(
        same.is_some() || !options.cni.is_supplied(),
        "the running lab does not have {:?}",
        options.cni
    );
    Ok(vec![lab])
}

/// `names` take the place of each suite's own filters.
pub fn run(labs: &[ChosenLab], build: &Build, names: &[String], keep: bool) -> Result<()> {
    let outcomes: Vec<_> = labs.iter().map(|lab| lab.run(build, names, keep)).collect();
    outcomes.into_iter().collect()
}

impl ChosenLab {
    fn run(&self, build: &Build, names: &[String], keep: bool) -> Result<()> {
        let variables = Vec::from_iter(keep.then(|| format!("{KEEP_VARIABLE}=1")));
        let mut commands = Vec::new();
        for &(suite, filters, skipped) in self.lab.suites {
            let executable = build.test(suite)?;
            let mut wanted: Vec<_> = filters.iter().map(|name| name.to_string()).collect();
            if !names.is_empty() {
                wanted = names.iter().filter(|name| listed(executable, name)).cloned().collect();
            }
            if names.is_empty() || !wanted.is_empty() {
                let mut command = as_root_in(build, suite, &wanted, &variables)?;
                command.args(skipped.iter().map(|name| format!("--skip={name}"))).arg(ALL_AT_ONCE);
                commands.push(command);
            }
        }
        for name in names {
            let has_it = |&(suite, ..): &(&str, _, _)| {
                build.test(suite).is_ok_and(|test| listed(test, name))
            };
            ensure!(self.lab.suites.iter().any(has_it), "no scenario is named like {name}");
        }
        let flags = Vec::from_iter(self.flags.iter().map(String::as_str));
        if !keep && !self.lab.flags.is_empty() {
            progress::step(format_args!("In a lab with {}", self.lab.flags.join(" ")));
        }
        let _lab = (!keep).then(|| LabGuard::with_lab(&flags)).transpose()?;
        let outcomes: Vec<_> = commands.iter_mut().map(run_scenarios).collect();
        outcomes.into_iter().collect()
    }
}

/// Leaves out the test runner's warnings of slow tests, as most are only waiting for their turn.
fn run_scenarios(suite: &mut process::Command) -> Result<()> {
    let mut child = suite.stdout(Stdio::piped()).spawn()?;
    for line in BufReader::new(child.stdout.take().expect("it is piped")).lines() {
        let line = line?;
        if !line.ends_with("has been running for over 60 seconds") {
            println!("{line}");
        }
    }
    ensure!(child.wait()?.success(), "scenarios failed");
    Ok(())
}
