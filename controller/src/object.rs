//! The kinds of Kubernetes objects that the controller handles, and their keys.

use std::fmt;

use k8s_openapi::api::core::v1::{Event, Namespace, Node, Pod, ResourceQuota, Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{ApiResource, GroupVersionKind, ObjectMeta};
use lodestone_api::{
    EgressIdentity, PublicIP, PublicIPClaim, PublicIPClass, PublicIPNode, PublicIPPeer,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Class,
    Claim,
    PublicIP,
    PublicIPNode,
    Identity,
    Peer,
    /// Secrets are watched only in the controller's own namespace.
    Secret,
    Service,
    Slice,
    ServiceCidr,
    Pod,
    Node,
    Namespace,
    Quota,
    Event,
}

impl Kind {
    pub const WATCHED: [Self; 14] = [
        Self::Class,
        Self::Claim,
        Self::PublicIP,
        Self::PublicIPNode,
        Self::Identity,
        Self::Peer,
        Self::Secret,
        Self::Service,
        Self::Slice,
        Self::ServiceCidr,
        Self::Pod,
        Self::Node,
        Self::Namespace,
        Self::Quota,
    ];

    pub fn resource(self) -> ApiResource {
        match self {
            Self::Class => ApiResource::erase::<PublicIPClass>(&()),
            Self::Claim => ApiResource::erase::<PublicIPClaim>(&()),
            Self::PublicIP => ApiResource::erase::<PublicIP>(&()),
            Self::PublicIPNode => ApiResource::erase::<PublicIPNode>(&()),
            Self::Identity => ApiResource::erase::<EgressIdentity>(&()),
            Self::Peer => ApiResource::erase::<PublicIPPeer>(&()),
            Self::Secret => ApiResource::erase::<Secret>(&()),
            Self::ServiceCidr => ApiResource::from_gvk(&GroupVersionKind::gvk(
                "networking.k8s.io",
                "v1",
                "ServiceCIDR",
            )),
            Self::Service => ApiResource::erase::<Service>(&()),
            Self::Slice => ApiResource::erase::<EndpointSlice>(&()),
            Self::Pod => ApiResource::erase::<Pod>(&()),
            Self::Node => ApiResource::erase::<Node>(&()),
            Self::Namespace => ApiResource::erase::<Namespace>(&()),
            Self::Quota => ApiResource::erase::<ResourceQuota>(&()),
            Self::Event => ApiResource::erase::<Event>(&()),
        }
    }
}

/// Identifies an object of a known kind. The namespace is empty for a cluster-scoped object. Keys
/// sort by namespace first.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub fn of(meta: &ObjectMeta) -> Self {
        Self::new(meta.namespace.as_deref().unwrap_or(""), meta.name.as_deref().unwrap_or(""))
    }

    pub fn sibling(&self, name: &str) -> Self {
        Self::new(&self.namespace, name)
    }

    /// The range of every key in `namespace`. No valid name sorts after `~`.
    pub fn all_in(namespace: &str) -> std::ops::Range<Self> {
        Self::new(namespace, "")..Self::new(namespace, "~")
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if !self.namespace.is_empty() {
            write!(f, "{}/", self.namespace)?;
        }
        f.write_str(&self.name)
    }
}

pub trait MetaExt {
    fn is_terminating(&self) -> bool;
    fn is_protected(&self) -> bool;
    fn annotation(&self, key: &str) -> Option<&str>;
    fn label(&self, key: &str) -> Option<&str>;
}

impl MetaExt for ObjectMeta {
    fn is_terminating(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    fn is_protected(&self) -> bool {
        self.finalizers.iter().flatten().any(|name| name == lodestone_api::FINALIZER)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str)
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.labels.as_ref()?.get(key).map(String::as_str)
    }
}
