//! The API server, as seen by one user working in one namespace.

use std::fmt::Debug;

use anyhow::{Result, ensure};
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::RoleBinding;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::{ClusterResourceScope, NamespaceResourceScope, Request};
use kube::{Api, Client, Config, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use xtask::lab::admin_kubeconfig;
use xtask::process::Run;

use crate::Host;
use crate::manifest::Manifest;
use crate::wait::{eventually, unblock};

/// The label on every object that a scenario creates, by which clean-up finds the cluster-scoped
/// ones.
pub(crate) const SCENARIO_LABEL: &str = "lodestone.test/scenario";

/// Any kind of object, namespaced or not.
pub trait Object:
    Resource<DynamicType = (), Scope: Scope> + Clone + Debug + DeserializeOwned
{
}
impl<K: Resource<DynamicType = (), Scope: Scope> + Clone + Debug + DeserializeOwned> Object for K {}

pub trait Scope: Sized {
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: Client, namespace: &str) -> Api<K>;
}

impl Scope for NamespaceResourceScope {
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: Client, namespace: &str) -> Api<K> {
        Api::namespaced(client, namespace)
    }
}

impl Scope for ClusterResourceScope {
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: Client, _: &str) -> Api<K> {
        Api::all(client)
    }
}

/// A namespace, and the user who acts in it. Its methods take cluster-scoped kinds too.
#[derive(Clone)]
pub struct Namespace {
    name: String,
    scenario: String,
    client: Client,
    pub(crate) token: Option<String>,
}

impl Namespace {
    pub(crate) async fn as_admin(name: &str, scenario: &str) -> Self {
        let client = connect(None).await.expect("the lab's kubeconfig is usable");
        Self { name: name.into(), scenario: scenario.into(), client, token: None }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub fn api<K: Object>(&self) -> Api<K> {
        K::Scope::api(self.client(), &self.name)
    }

    /// Returns the same user, acting in another namespace.
    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self { name: namespace.into(), ..self.clone() }
    }

    /// Acts as a tenant: a new ServiceAccount with the stock `edit` role in this namespace.
    pub async fn tenant(&self, account: &str) -> Self {
        self.service_account(account, "edit").await
    }

    /// Acts as a new ServiceAccount that has the ClusterRole `role` in this namespace.
    pub async fn service_account(&self, account: &str, role: &str) -> Self {
        self.create(Manifest::<ServiceAccount>::new(account)).await;
        let binding = Manifest::<RoleBinding>::new(account).with(json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": self.name}],
        }));
        self.create(binding).await;
        let account = self.acting_as(account).await;
        // Every stock role may list ServiceAccounts, so listing them shows when the role applies.
        let accounts = account.api::<ServiceAccount>();
        eventually("the role is in force", async || Ok(accounts.list(&Default::default()).await?))
            .await;
        account
    }

    /// Acts as an existing ServiceAccount of this namespace, with a real token.
    pub async fn acting_as(&self, account: &str) -> Self {
        let (accounts, request) = (self.api::<ServiceAccount>(), TokenRequest::default());
        let issued = accounts.create_token_request(account, &PostParams::default(), &request).await;
        let token = issued.expect("a token is issued").status.expect("a token is returned").token;
        let client = connect(Some(&token)).await.expect("the lab's kubeconfig is usable");
        Self { client, token: Some(token), ..self.clone() }
    }

    pub async fn try_create<K: Object>(&self, manifest: Manifest<K>) -> kube::Result<K> {
        let body = manifest.labelled(SCENARIO_LABEL, &self.scenario).json.to_string();
        let request = Request::new(self.api::<K>().resource_url());
        let request = request.create(&PostParams::default(), body.into());
        self.client.request(request.map_err(kube::Error::BuildRequest)?).await
    }

    pub async fn create<K: Object>(&self, manifest: Manifest<K>) -> K {
        let name = manifest.json["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        expect::<K, _>("create", &name, self.try_create(manifest).await)
    }

    pub async fn get<K: Object>(&self, name: &str) -> K {
        expect::<K, _>("get", name, self.api().get(name).await)
    }

    /// Applies a JSON merge patch.
    pub async fn try_patch<K: Object>(&self, name: &str, patch: Value) -> kube::Result<K> {
        self.api().patch(name, &PatchParams::default(), &Patch::Merge(patch)).await
    }

    pub async fn patch<K: Object>(&self, name: &str, patch: Value) -> K {
        expect::<K, _>("patch", name, self.try_patch(name, patch).await)
    }

    /// Changes an existing object to what `manifest` says. Other fields stay.
    pub async fn update<K: Object>(&self, manifest: Manifest<K>) -> K {
        let name = manifest.json["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        self.patch(&name, manifest.json).await
    }

    /// Asks for an object's deletion, which finalizers may hold up.
    pub async fn start_deleting<K: Object>(&self, name: &str) {
        expect::<K, _>(
            "delete",
            name,
            self.api::<K>().delete(name, &DeleteParams::default()).await,
        );
    }

    /// Deletes an object, and waits until it is gone.
    pub async fn delete<K: Object>(&self, name: &str) {
        self.start_deleting::<K>(name).await;
        self.until_gone::<K>(name).await;
    }

    pub async fn until_gone<K: Object>(&self, name: &str) {
        eventually(&format!("{} {name} is gone", K::kind(&())), async || {
            let Some(object) = self.api::<K>().get_opt(name).await? else { return Ok(()) };
            anyhow::bail!("it has the finalizers {:?}", object.finalizers())
        })
        .await
    }

    /// Waits until the object exists and satisfies `holds`, and returns it. `what` describes the
    /// condition in the message of a timeout, such as "is Ready".
    pub async fn until<K: Object>(&self, name: &str, what: &str, holds: impl Fn(&K) -> bool) -> K {
        eventually(&format!("{} {name} {what}", K::kind(&())), async || {
            let object = self.api::<K>().get(name).await?;
            ensure!(holds(&object), "it does not; the report below shows its state");
            Ok(object)
        })
        .await
    }

    /// Runs kubectl as this user in this namespace. An error carries what it printed.
    pub async fn kubectl(&self, args: &[&str]) -> Result<String> {
        self.feed_kubectl(args, "").await
    }

    pub async fn feed_kubectl(&self, args: &[&str], input: &str) -> Result<String> {
        let input = input.to_owned();
        let mut kubectl = Host::Control.command("kubectl");
        kubectl.arg(format!("--namespace={}", self.name));
        kubectl.args(self.token.iter().map(|token| format!("--token={token}"))).args(args);
        unblock(move || kubectl.feed(&input)).await
    }
}

async fn connect(token: Option<&str>) -> Result<Client> {
    let kubeconfig = Kubeconfig::read_from(admin_kubeconfig())?;
    let mut config =
        Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
    // A proxy from the environment would be unreachable inside the lab.
    config.proxy_url = None;
    if let Some(token) = token {
        config.auth_info.token = Some(token.into());
    }
    Ok(config.try_into()?)
}

fn expect<K: Object, T>(verb: &str, name: &str, result: kube::Result<T>) -> T {
    result.unwrap_or_else(|error| panic!("cannot {verb} {} {name}: {error}", K::kind(&())))
}
