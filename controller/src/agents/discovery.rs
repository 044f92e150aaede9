//! The leader keeps the certificates' Secret, and the ConfigMap by which agents find it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject, ListParams, PostParams};
use kube::runtime::watcher::Config;
use kube::{Api, Client, Resource};
use lodestone_proto::discovery::{CA_BUNDLE, ENDPOINTS};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::certificates::{self, SECRET, SECRET_KEY};
use crate::apiserver::{in_time, watch};

const CONFIG_MAP: &str = "lodestone-discovery";
const SERVICE: &str = "lodestone-controller";
const SLICES: &str = "kubernetes.io/service-name=lodestone-controller";
const CHECK_AGE_EVERY: Duration = Duration::from_secs(3600);
const RETRY_AFTER: Duration = Duration::from_secs(2);

/// Keeps the Secret and the ConfigMap up to date until the future is dropped.
pub async fn maintain(client: Client) {
    let named = |name| Config::default().fields(&format!("metadata.name={name}"));
    let sources = [
        (ApiResource::erase::<Secret>(&()), named(SECRET)),
        (ApiResource::erase::<ConfigMap>(&()), named(CONFIG_MAP)),
        (ApiResource::erase::<EndpointSlice>(&()), Config::default().labels(SLICES)),
    ];
    let watches = sources.map(|(resource, config)| {
        let api = Api::<DynamicObject>::default_namespaced_with(client.clone(), &resource);
        watch::events(api, config).boxed()
    });
    let mut changes = stream::select_all(watches).ready_chunks(64);
    loop {
        let outcome = in_time(refresh(&client)).await;
        if let Err(error) = &outcome {
            tracing::warn!("cannot publish the controller to agents: {error:#}");
        }
        _ = timeout(outcome.map_or(RETRY_AFTER, |()| CHECK_AGE_EVERY), changes.next()).await;
    }
}

async fn refresh(client: &Client) -> Result<()> {
    let secret = upsert(Api::default_namespaced(client.clone()), SECRET, |secret: &mut Secret| {
        let generations = certificates::rotate(&certificates::read(secret), Timestamp::now())?;
        secret.data =
            Some([(SECRET_KEY.into(), ByteString(serde_json::to_vec(&generations)?))].into());
        Ok(())
    });
    let bundle = certificates::read(&secret.await?).into_iter().map(|g| g.ca).collect();

    let service = Api::<Service>::default_namespaced(client.clone()).get(SERVICE).await?;
    let slices = Api::<EndpointSlice>::default_namespaced(client.clone());
    let slices = slices.list(&ListParams::default().labels(SLICES)).await?.items;
    let pods: BTreeSet<_> = slices.iter().filter_map(pods).flatten().collect();
    // The kubelet is slow to refresh a mounted ConfigMap, so one without the controller's pods
    // would hold up the agents that start with it.
    if pods.is_empty() {
        return Ok(());
    }
    let endpoints =
        cluster_ip(&service).into_iter().chain(pods).map(|at| format!("{at}\n")).collect();
    let data = BTreeMap::from([(CA_BUNDLE.into(), bundle), (ENDPOINTS.into(), endpoints)]);
    let publish = |config_map: &mut ConfigMap| {
        config_map.data = Some(data);
        // The owner reference removes the ConfigMap on uninstall. Otherwise the next install's
        // agents would start with stale addresses.
        config_map.metadata.owner_references = service.owner_ref(&()).map(|owner| vec![owner]);
        Ok(())
    };
    upsert(Api::default_namespaced(client.clone()), CONFIG_MAP, publish).await.map(drop)
}

fn socket(ip: &str, port: i32) -> Option<SocketAddr> {
    Some(SocketAddr::new(ip.parse().ok()?, port.try_into().ok()?))
}

fn cluster_ip(service: &Service) -> Option<SocketAddr> {
    let spec = service.spec.as_ref()?;
    socket(spec.cluster_ip.as_ref()?, spec.ports.as_ref()?.first()?.port)
}

/// Lists the controller's pods, ready or not, since any may lead by the time an agent reads the
/// list.
fn pods(slice: &EndpointSlice) -> Option<impl Iterator<Item = SocketAddr>> {
    let port = slice.ports.as_ref()?.first()?.port?;
    let addresses = slice.endpoints.iter().flat_map(|endpoint| &endpoint.addresses);
    Some(addresses.filter_map(move |ip| socket(ip, port)))
}

/// Creates or updates an object. It writes only if `edit` changes something, and only over the
/// version that it read.
pub(super) async fn upsert<K>(
    api: Api<K>,
    name: &str,
    edit: impl FnOnce(&mut K) -> Result<()>,
) -> Result<K>
where
    K: Resource + Clone + Debug + Default + PartialEq + Serialize + DeserializeOwned,
{
    let old = api.get_opt(name).await?;
    let mut new = old.clone().unwrap_or_default();
    new.meta_mut().name = Some(name.into());
    edit(&mut new)?;
    Ok(match old {
        Some(old) if old == new => old,
        Some(_) => api.replace(name, &PostParams::default(), &new).await?,
        None => api.create(&PostParams::default(), &new).await?,
    })
}
