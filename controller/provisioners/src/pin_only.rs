//! Backends that need only annotations.

use tonic::Status;

use crate::contract::{ADDRESSES, Class, PinRule};
use crate::{Backend, marks, parameters};

#[derive(Clone, Copy)]
pub enum PinOnly {
    KubeVip,
    /// OpenELB serves only addresses within an Eip object, which the admin creates.
    OpenElb,
}

impl Backend for PinOnly {
    fn name(&self) -> &'static str {
        match self {
            Self::KubeVip => "kube-vip.cozystack.io",
            Self::OpenElb => "openelb.cozystack.io",
        }
    }

    fn pin(&self, class: &Class) -> Result<PinRule, Status> {
        parameters(class, &[])?;
        Ok(match self {
            Self::KubeVip => PinRule {
                annotations: marks([("kube-vip.io/loadbalancerIPs", ADDRESSES)]),
                ..PinRule::default()
            },
            Self::OpenElb => PinRule {
                annotations: marks([
                    ("lb.kubesphere.io/v1alpha1", "openelb"),
                    ("eip.openelb.kubesphere.io/v1alpha1", ADDRESSES),
                ]),
                rival_annotations: vec!["eip.openelb.kubesphere.io/v1alpha2".into()],
                single_address: true,
                ..PinRule::default()
            },
        })
    }
}
