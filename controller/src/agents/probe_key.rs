//! The key that signs the probes between nodes. It has a Secret of its own, so that nothing that
//! happens to the certificates changes it.

use std::time::Duration;

use anyhow::{Result, anyhow};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};

use super::{certificates, discovery};
use crate::apiserver::in_time;

const SECRET: &str = "lodestone-probe-key";
const FIELD: &str = "key";
const LENGTH: usize = 16;

/// Reads the key, or makes it. Retries until it has one.
pub async fn obtain(client: &Client) -> Vec<u8> {
    loop {
        let api = Api::default_namespaced(client.clone());
        match in_time(discovery::upsert(api, SECRET, fill)).await.map(|secret| read(&secret)) {
            Ok(Some(key)) => return key,
            Ok(None) => tracing::warn!("Secret {SECRET} was stored without its key"),
            Err(error) => tracing::warn!("cannot keep the probe key in Secret {SECRET}: {error:#}"),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn read(secret: &Secret) -> Option<Vec<u8>> {
    Some(secret.data.as_ref()?.get(FIELD)?.0.clone()).filter(|key| key.len() == LENGTH)
}

fn fill(secret: &mut Secret) -> Result<()> {
    if read(secret).is_none() {
        let mut key = vec![0; LENGTH];
        certificates::provider()
            .secure_random
            .fill(&mut key)
            .map_err(|_| anyhow!("no random bytes"))?;
        secret.data.get_or_insert_default().insert(FIELD.into(), ByteString(key));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_random_and_made_once() {
        let [mut ours, mut other] = [Secret::default(), Secret::default()];
        fill(&mut ours).unwrap();
        fill(&mut other).unwrap();
        let first = read(&ours).unwrap();
        fill(&mut ours).unwrap();
        assert_eq!(read(&ours).unwrap(), first);
        assert_ne!(read(&other).unwrap(), first);
    }
}
