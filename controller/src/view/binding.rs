//! Reads the binding between a claim and its PublicIPs from either side.

use std::net::IpAddr;

use lodestone_api::address::from_object_name;
use lodestone_api::{
    ALSO_IN_CLASS_ANNOTATION, ClaimPhase, ClaimRef, PortBlocks, PublicIP, PublicIPClaim,
};

use crate::object::{Key, MetaExt};

pub trait ClaimExt {
    /// The addresses in `spec.publicIPNames`.
    fn named(&self) -> impl Iterator<Item = IpAddr>;
    /// The addresses in `status.allocating`.
    fn chosen(&self) -> impl Iterator<Item = IpAddr>;
    /// Whether the claim's status has reported `ip`, whether or not the claim still has it.
    fn had(&self, ip: IpAddr) -> bool;
    fn phase(&self) -> ClaimPhase;
    fn holds(&self, public_ip: &PublicIP) -> bool;
}

impl ClaimExt for PublicIPClaim {
    fn named(&self) -> impl Iterator<Item = IpAddr> {
        self.spec.public_ip_names.iter().filter_map(|name| from_object_name(name))
    }

    fn chosen(&self) -> impl Iterator<Item = IpAddr> {
        let names = self.status.iter().flat_map(|status| &status.allocating);
        names.filter_map(|name| from_object_name(name))
    }

    fn had(&self, ip: IpAddr) -> bool {
        let mut reported = self.status.iter().flat_map(|status| &status.public_ips);
        reported.any(|bound| from_object_name(&bound.name) == Some(ip))
            || self.phase() == ClaimPhase::Lost && self.named().any(|named| named == ip)
    }

    fn phase(&self) -> ClaimPhase {
        self.status.as_ref().map(|status| status.phase).unwrap_or_default()
    }

    fn holds(&self, public_ip: &PublicIP) -> bool {
        public_ip.binding().is_some_and(|binding| binding.uid == self.metadata.uid)
    }
}

pub trait PublicIPExt {
    fn claim_key(&self) -> Option<Key>;
    /// The `claimRef`, if it records a binding that has not been released.
    fn binding(&self) -> Option<&ClaimRef>;
    /// The value for `status.binding`: the UIDs of this object and of its claim.
    fn binding_mark(&self) -> Option<String>;
    /// Whether a controller has seen this very binding. It is false after a restore from a backup,
    /// since the UIDs have changed.
    fn was_seen_bound(&self) -> bool;
    fn is_released(&self) -> bool;
    /// Whether any claim of its class may have the address.
    fn is_available(&self) -> bool;
    fn port_blocks(&self) -> Option<&PortBlocks>;
    /// The class of the other backend that also serves the address during a switch.
    fn also_in_class(&self) -> Option<&str>;
}

impl PublicIPExt for PublicIP {
    fn claim_key(&self) -> Option<Key> {
        self.spec.claim_ref.as_ref().map(|claim| Key::new(&claim.namespace, &claim.name))
    }

    fn binding(&self) -> Option<&ClaimRef> {
        self.spec
            .claim_ref
            .as_ref()
            .filter(|claim| claim.uid.is_some() && claim.released_at.is_none())
    }

    fn binding_mark(&self) -> Option<String> {
        Some(format!("{}/{}", self.metadata.uid.as_ref()?, self.binding()?.uid.as_ref()?))
    }

    fn was_seen_bound(&self) -> bool {
        let recorded = self.status.as_ref().and_then(|status| status.binding.as_ref());
        recorded.is_some() && recorded == self.binding_mark().as_ref()
    }

    fn is_released(&self) -> bool {
        let claim = self.spec.claim_ref.as_ref();
        claim.is_some_and(|claim| claim.uid.is_some() && claim.released_at.is_some())
    }

    fn is_available(&self) -> bool {
        self.spec.claim_ref.is_none() && !self.metadata.is_terminating()
    }

    fn port_blocks(&self) -> Option<&PortBlocks> {
        self.status.as_ref()?.port_blocks.as_ref()
    }

    fn also_in_class(&self) -> Option<&str> {
        self.metadata.annotation(ALSO_IN_CLASS_ANNOTATION)
    }
}
