//! A Service, a pod or an EgressIdentity that can have a claim.

use std::fmt;

use k8s_openapi::jiff::Timestamp;
use lodestone_api::{Attachment, PublicIPClaim, Target, TargetKind};

use crate::view::{ExposedPort, IdentityView, PodView, ServiceView};

#[derive(Clone, Copy)]
pub enum Workload<'a> {
    Service(&'a ServiceView),
    Pod(&'a str, &'a PodView),
    Identity(&'a IdentityView),
}

impl<'a> Workload<'a> {
    pub fn id(self) -> (TargetKind, &'a str) {
        match self {
            Self::Service(service) => (TargetKind::Service, service.name()),
            Self::Pod(name, _) => (TargetKind::Pod, name),
            Self::Identity(identity) => (TargetKind::EgressIdentity, identity.name()),
        }
    }

    pub fn is(self, target: &Target) -> bool {
        self.id() == (target.kind, &target.name)
    }

    pub fn is_target_of(self, claim: &PublicIPClaim) -> bool {
        claim.spec.active_target.as_ref().is_some_and(|target| self.is(target))
    }

    /// The workload's entry in the claim's status.
    pub fn recorded(self, claim: &PublicIPClaim) -> Option<&Attachment> {
        claim.attachments().iter().find(|had| self.id() == (had.kind, &had.name))
    }

    pub fn service(self) -> Option<&'a ServiceView> {
        if let Self::Service(service) = self { Some(service) } else { None }
    }

    pub fn ports(self) -> impl Iterator<Item = &'a ExposedPort> {
        self.service().into_iter().flat_map(|service| service.ports.keys())
    }

    pub fn created(self) -> Option<Timestamp> {
        let metadata = match self {
            Self::Service(service) => &service.metadata,
            Self::Pod(_, pod) => return pod.created,
            Self::Identity(identity) => &identity.object.metadata,
        };
        metadata.creation_timestamp.as_ref().map(|time| time.0)
    }

    pub fn target(self) -> Target {
        let (kind, name) = self.id();
        Target { kind, name: name.into() }
    }

    pub fn attachment(self) -> Attachment {
        let Target { kind, name } = self.target();
        Attachment { kind, name, ports: self.ports().map(ExposedPort::to_string).collect() }
    }
}

impl fmt::Display for Workload<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (kind, name) = self.id();
        write!(f, "{kind} {name}")
    }
}
