//! The controller's certificates, and when they change.
//!
//! Each generation is a new CA that signs one server certificate, after which its key is thrown
//! away. Agents are given a new CA a week before it is used, and keep the old one until the next.

use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::tz::Offset;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use lodestone_proto::discovery::SERVER_NAME;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};

pub const SECRET: &str = "lodestone-ca";
pub const SECRET_KEY: &str = "generations.json";

const fn days(count: i64) -> SignedDuration {
    SignedDuration::from_hours(24 * count)
}

const LIFETIME: SignedDuration = days(730);
const RENEW_AFTER: SignedDuration = days(180);
const NOTICE: SignedDuration = days(7);
/// Certificates are valid from this long before they are made, for nodes whose clocks are behind.
const BACKDATING: SignedDuration = days(2);

/// One CA and the server certificate that it signed, all in PEM.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    /// When the generation was made, in Unix seconds.
    pub created: i64,
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

/// Returns the stored generations, oldest first. A damaged Secret reads as empty, and is replaced.
pub fn read(secret: &Secret) -> Vec<Generation> {
    let stored = secret.data.as_ref().and_then(|data| data.get(SECRET_KEY));
    let mut all: Vec<Generation> =
        stored.and_then(|json| serde_json::from_slice(&json.0).ok()).unwrap_or_default();
    all.retain(|generation| load(generation).is_ok());
    all
}

#[allow(deprecated, reason = "rustls flags ring for its lack of post-quantum key exchange")]
pub(super) fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

pub(super) fn load(generation: &Generation) -> Result<Arc<CertifiedKey>> {
    let chain = vec![CertificateDer::from_pem_slice(generation.certificate.as_bytes())?];
    let key = PrivateKeyDer::from_pem_slice(generation.key.as_bytes())?;
    Ok(CertifiedKey::from_der(chain, key, &provider())?.into())
}

fn age(created: i64, now: Timestamp) -> SignedDuration {
    SignedDuration::from_secs(now.as_second().saturating_sub(created))
}

pub fn rotate(old: &[Generation], now: Timestamp) -> Result<Vec<Generation>> {
    let newest = old.last();
    if newest.is_some_and(|newest| (-BACKDATING..RENEW_AFTER).contains(&age(newest.created, now))) {
        return Ok(old.into());
    }
    let in_use =
        newest.filter(|g| (-BACKDATING..LIFETIME - NOTICE * 2).contains(&age(g.created, now)));
    Ok(in_use.cloned().into_iter().chain([generate(now)?]).collect())
}

/// Picks the newest generation whose CA agents have had time to receive. Each generation is given
/// with its creation time.
pub fn to_serve<T>(generations: &[(i64, T)], now: Timestamp) -> Option<&T> {
    let known = generations.iter().rfind(|(created, _)| age(*created, now) >= NOTICE);
    known.or(generations.first()).map(|(_, generation)| generation)
}

fn generate(now: Timestamp) -> Result<Generation> {
    let date = |time| {
        let date = Offset::UTC.to_datetime(time);
        rcgen::date_time_ymd(date.year().into(), date.month() as u8, date.day() as u8)
    };
    let params = |common_name: String, names: Vec<String>| -> Result<CertificateParams> {
        let mut params = CertificateParams::new(names)?;
        params.distinguished_name.push(DnType::CommonName, common_name);
        (params.not_before, params.not_after) = (date(now - BACKDATING), date(now + LIFETIME));
        Ok(params)
    };
    let mut ca = params(format!("lodestone-ca-{}", now.as_second()), vec![])?;
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;
    let mut server = params(SERVER_NAME.into(), vec![SERVER_NAME.into()])?;
    server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let key = KeyPair::generate()?;
    let certificate = server.signed_by(&key, &ca)?.pem();
    Ok(Generation { created: now.as_second(), ca: ca.pem(), certificate, key: key.serialize_pem() })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rustls::RootCertStore;
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::UnixTime;

    use super::*;

    fn is_trusted(served: &[Generation], bundle: &[Generation], now: Timestamp) -> bool {
        let der = |pem: &String| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(bundle.iter().map(|generation| der(&generation.ca)));
        let served: Vec<_> = served.iter().map(|g| (g.created, der(&g.certificate))).collect();
        let time = UnixTime::since_unix_epoch(Duration::from_secs(now.as_second() as u64));
        let name = SERVER_NAME.try_into().unwrap();
        let verifier =
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build().unwrap();
        verifier.verify_server_cert(to_serve(&served, now).unwrap(), &[], &name, &[], time).is_ok()
    }

    #[test]
    fn an_agent_whose_bundle_is_days_old_trusts_the_controller_through_years_of_rotation() {
        let start = Timestamp::from_second(1_800_000_000).unwrap();
        let first = rotate(&[], start).unwrap();
        let mut current = first.clone();
        for day in (0..1500).step_by(5) {
            let now = start + days(day);
            let earlier = current;
            current = rotate(&earlier, now).unwrap();
            assert!(current.len() <= 2);
            assert!(is_trusted(&current, &earlier, now), "day {day}");
        }
        assert!(!is_trusted(&current, &first, start + days(1500)));
    }

    #[test]
    fn an_expired_certificate_is_replaced_without_notice() {
        let start = Timestamp::from_second(1_800_000_000).unwrap();
        let later = start + days(1000);
        let renewed = rotate(&rotate(&[], start).unwrap(), later).unwrap();
        assert!(is_trusted(&renewed, &renewed, later));
    }
}
