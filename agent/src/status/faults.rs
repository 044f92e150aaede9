//! Faults of a node, mostly caused by other software on it. Each makes the claims that it affects
//! not Ready, with a message that names the cause and the fix.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// Advice for each message about a runtime whose CNI directories are not the default ones.
pub const DIRECTORIES: &str = "Set cni.confDir and cni.binDir to the runtime's: on k3s \
    /var/lib/rancher/k3s/agent/etc/cni/net.d and /var/lib/rancher/k3s/data/cni, and on MicroK8s \
    /var/snap/microk8s/current/args/cni-network and /var/snap/microk8s/current/opt/cni/bin";

/// How long a fault is reported after it was last seen. It exceeds the interval between checks.
const LIFETIME: Duration = Duration::from_secs(8);

/// Which addresses a fault affects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    /// Every address that this node serves.
    Node,
    /// Every address that a pod of this node leaves as.
    Identities,
    /// The addresses that the pod on this link leaves as.
    Pod(u32),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Fault {
    #[error("the hook is off, so a new pod could leave as the node. Set cni.enabled")]
    HookOff,
    #[error("the container runtime's hook is not installed: {0}")]
    HookNotInstalled(String),
    #[error(
        "a pod started without Lodestone's hook, so a new pod could leave as the node. \
         {DIRECTORIES}. The next pod that starts through the hook clears this"
    )]
    HookNotCalled,
    #[error("{0}")]
    NotWritten(String),
    #[error("{0}")]
    RulesNotInstalled(String),
    #[error(
        "another program removed or changed the nftables table lodestone, and packets were dropped \
         until it was put back. Keep firewall scripts from running `nft flush ruleset`"
    )]
    RulesRemoved,
    #[error(
        "another XDP program on {link} sees each packet first, and may take it. Remove that \
         program, or set agent.hook=tc to accept that"
    )]
    ForeignXdp { link: String },
    #[error(
        "another TC program on {link} was put ahead of ours, or removed it. {}",
        if *is_restored {
            "Ours is first again; keep that program from doing so"
        } else {
            "Have that program attach last"
        }
    )]
    ForeignTc { link: String, is_restored: bool },
    #[error(
        "a pod's packets are routed out of a link on which they cannot take its identity, and are \
         dropped as unhooked_link. List that network in excludedDestinations or internalNetworks"
    )]
    UnhookedLink,
    #[error(
        "a pod's packets are taken by a proxy on the node, which would send them as the node, and \
         are dropped as proxied. Remove the L7 policy, or list the destination in \
         excludedDestinations"
    )]
    Proxied,
    #[error(
        "a pod's packets reach the uplink with their source already changed, and are dropped as \
         masqueraded. Keep the CNI from masquerading on the pod's own link"
    )]
    Masqueraded,
}

/// The faults seen recently. Each expires unless it is seen again.
#[derive(Default)]
pub struct Faults(BTreeMap<(Subject, Fault), Instant>);

impl Faults {
    /// Returns whether the fault is new.
    pub fn record(&mut self, subject: Subject, fault: Fault, now: Instant) -> bool {
        let is_new = self.0.insert((subject, fault.clone()), now).is_none();
        if is_new {
            tracing::warn!(?subject, "{fault}");
        }
        is_new
    }

    pub fn recent(&mut self, now: Instant) -> impl Iterator<Item = (Subject, Fault)> {
        self.0.retain(|_, seen| now < *seen + LIFETIME);
        self.0.keys().cloned()
    }
}
