//! An argument that is an address or a claim.

use std::convert::Infallible;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use lodestone_api::address::{from_object_name, object_name};
use lodestone_api::{PublicIP, PublicIPClaim};

use crate::cluster::{Cluster, if_allowed, list};

#[derive(Clone, Debug, PartialEq)]
pub enum AddressOrClaim {
    Address(IpAddr),
    Claim { namespace: Option<String>, name: String },
}

impl FromStr for AddressOrClaim {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        let text = text.trim().to_lowercase();
        let bare = text.trim_end_matches("/32").trim_end_matches("/128").trim_matches(['[', ']']);
        if let Some(ip) =
            bare.parse::<IpAddr>().ok().or_else(|| from_object_name(bare.rsplit('/').next()?))
        {
            return Ok(Self::Address(ip.to_canonical()));
        }
        let (namespace, name) = text.rsplit_once('/').unwrap_or(("", &text));
        let is_a_kind = matches!(
            namespace.split('.').next(),
            Some("" | "pipc" | "publicipclaim" | "publicipclaims")
        );
        Ok(Self::Claim { namespace: (!is_a_kind).then(|| namespace.into()), name: name.into() })
    }
}

pub enum Found {
    Claim(Box<PublicIPClaim>),
    /// An address that no claim has.
    Unclaimed(Box<PublicIP>),
}

impl AddressOrClaim {
    /// Looks the argument up. Also returns a cluster handle for the claim's namespace.
    pub async fn find(&self, cluster: &Cluster) -> Result<(Cluster, Found)> {
        let ip = match self {
            Self::Address(ip) => *ip,
            Self::Claim { namespace, name } => {
                let cluster = cluster.within(namespace.as_ref().unwrap_or(&cluster.namespace));
                let claim = cluster.api().get_opt(name).await?;
                let claim = claim.with_context(|| {
                    format!("namespace {} has no claim {name}", cluster.namespace)
                })?;
                return Ok((cluster, Found::Claim(Box::new(claim))));
            }
        };
        let has_it = |claim: &PublicIPClaim| claim.addresses().contains(&ip);
        let Some(public_ip) =
            if_allowed(cluster.all::<PublicIP>().get_opt(&object_name(ip)).await)?
        else {
            let claim = list(&cluster.api()).await?.into_iter().find(has_it);
            let claim = claim
                .with_context(|| format!("no claim in namespace {} has {ip}", cluster.namespace))?;
            return Ok((cluster.clone(), Found::Claim(Box::new(claim))));
        };
        let public_ip = public_ip.with_context(|| format!("no PublicIP has {ip}"))?;
        if let Some(owner) = &public_ip.spec.claim_ref {
            let cluster = cluster.within(&owner.namespace);
            if let Some(claim) = cluster.api().get_opt(&owner.name).await?.filter(has_it) {
                return Ok((cluster, Found::Claim(Box::new(claim))));
            }
        }
        Ok((cluster.clone(), Found::Unclaimed(Box::new(public_ip))))
    }

    pub async fn claim(&self, cluster: &Cluster) -> Result<(Cluster, PublicIPClaim)> {
        match self.find(cluster).await? {
            (cluster, Found::Claim(claim)) => Ok((cluster, *claim)),
            (_, Found::Unclaimed(public_ip)) => bail!("no claim has {}", public_ip.spec.address),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_is_read_as_people_type_it() {
        let read = |text: &str| text.parse::<AddressOrClaim>().unwrap();
        for text in [
            " 2001:DB8:0::7\r\n",
            "[2001:db8::7]",
            "2001:db8::7/128",
            "pip-2001-db8--7",
            "pip/pip-2001-db8--7",
        ] {
            assert_eq!(
                read(text),
                AddressOrClaim::Address("2001:db8::7".parse().unwrap()),
                "{text}"
            );
        }
        for text in ["web", "Web ", "pipc/web", "publicipclaim.network.cozystack.io/web"] {
            assert_eq!(read(text), AddressOrClaim::Claim { namespace: None, name: "web".into() });
        }
        assert_eq!(
            read("shop/web"),
            AddressOrClaim::Claim { namespace: Some("shop".into()), name: "web".into() }
        );
    }
}
