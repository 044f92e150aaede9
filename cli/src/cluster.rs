//! The API server, reached as kubectl would.

use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::api::{ListParams, Patch, PatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const PAGE_SIZE: u32 = 2000;

#[derive(clap::Args)]
pub struct ConnectionFlags {
    /// The namespace; without it, the context's
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// The kubeconfig's context to use
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig file to use
    #[arg(long, global = true)]
    kubeconfig: Option<PathBuf>,
    /// A bearer token, in place of the kubeconfig's user
    #[arg(long, global = true)]
    token: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    impersonate: Option<String>,
    /// How long to wait for each result, such as 90s or 5m
    #[arg(long, global = true, default_value = "2m", value_parser = duration)]
    timeout: Duration,
}

/// Parses a duration as kubectl writes it, such as `90s`. A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration> {
    let text = text.replace(' ', "").to_lowercase();
    let text = if text.ends_with(|c: char| c.is_ascii_digit()) { text + "s" } else { text };
    let duration: kube::core::Duration = text.parse()?;
    anyhow::ensure!(!duration.is_negative(), "it is negative");
    Ok(duration.into())
}

impl ConnectionFlags {
    pub async fn open(&self) -> Result<Cluster> {
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let mut config = match &self.kubeconfig {
            Some(path) => {
                Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
            }
            None if self.context.is_some() => Config::from_kubeconfig(&options).await?,
            None => Config::infer().await.context("cannot find a cluster: set KUBECONFIG")?,
        };
        if let Some(token) = &self.token {
            config.auth_info = Default::default();
            config.auth_info.token = Some(token.as_str().into());
        }
        config.auth_info.impersonate = self.impersonate.clone().or(config.auth_info.impersonate);
        config.connect_timeout = Some(Duration::from_secs(10));
        config.read_timeout = Some(Duration::from_secs(60));
        Ok(Cluster {
            namespace: self.namespace.clone().unwrap_or_else(|| config.default_namespace.clone()),
            client: config.clone().try_into()?,
            config,
            timeout: self.timeout,
        })
    }
}

pub trait KubeObject: Resource + Clone + Debug + DeserializeOwned {}
impl<K: Resource + Clone + Debug + DeserializeOwned> KubeObject for K {}

#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    pub config: Config,
    pub namespace: String,
    pub timeout: Duration,
}

impl Cluster {
    /// The API of a namespaced kind, in the current namespace.
    pub fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// The API of a kind across all namespaces, or of a cluster-scoped kind.
    pub fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    pub fn within(&self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self.clone() }
    }
}

pub async fn list<K: KubeObject>(api: &Api<K>) -> kube::Result<Vec<K>> {
    select(api, ListParams::default()).await
}

pub async fn select<K: KubeObject>(api: &Api<K>, params: ListParams) -> kube::Result<Vec<K>> {
    let (mut params, mut all) = (params.limit(PAGE_SIZE), Vec::new());
    loop {
        let page = api.list(&params).await?;
        all.extend(page.items);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(all);
        }
    }
}

/// Lists from the API server's cache, which is several times faster than an older etcd. The result
/// may be a moment stale, so it is only for display, never for a decision.
pub async fn list_cached<K: KubeObject>(api: &Api<K>, params: ListParams) -> kube::Result<Vec<K>> {
    Ok(api.list(&params.match_any()).await?.items)
}

pub async fn merge<K: KubeObject>(api: &Api<K>, name: &str, patch: Value) -> kube::Result<K> {
    let params =
        PatchParams { field_manager: Some("kubectl-publicip".into()), ..Default::default() };
    api.patch(name, &params, &Patch::Merge(patch)).await
}

/// The patch that sets an annotation, or with `None` removes it.
pub fn annotation(key: &str, value: Option<&str>) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

/// Turns a 403 into `None`, for objects that a tenant may not read.
pub fn if_allowed<T>(result: kube::Result<T>) -> kube::Result<Option<T>> {
    match result {
        Err(kube::Error::Api(status)) if status.code == 403 => Ok(None),
        other => other.map(Some),
    }
}

/// Describes an error in one line, with the API server's message in place of its whole response.
pub fn describe(error: &anyhow::Error) -> String {
    let mut causes = Vec::new();
    for cause in error.chain() {
        match cause.downcast_ref() {
            Some(kube::Error::Api(status)) if status.code == 404 && status.details.is_none() => {
                causes
                    .push("the cluster has no such kind of object. Is Lodestone installed?".into());
            }
            Some(kube::Error::Api(status)) => causes.push(status.message.clone()),
            Some(kube::Error::Service(_)) => {
                causes.push(format!("cannot reach the API server: {}", error.root_cause()))
            }
            _ => {
                causes.push(cause.to_string());
                continue;
            }
        }
        break;
    }
    causes.join(": ")
}
