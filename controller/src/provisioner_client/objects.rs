//! Writes a backend's own objects, such as MetalLB's pools, as its provisioner specifies them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, PostParams};
use kube::core::GroupVersion;
use kube::{Api, Client};
use lodestone_proto::provisioner::Object;
use serde_json::Value;

use crate::apiserver::FIELD_MANAGER;
use crate::object::Kind;
use crate::provisioning::ClassRequest;

pub struct Objects {
    client: Client,
    /// For each object's UID: the spec that was written, and the spec that the API server stored.
    /// Comparing with the stored one keeps the server's defaults from looking like drift.
    written: BTreeMap<Option<String>, [Value; 2]>,
}

impl Objects {
    pub fn new(client: Client) -> Self {
        Self { client, written: BTreeMap::new() }
    }

    pub async fn write(&mut self, wanted: &ClassRequest, objects: &[Object]) -> Result<()> {
        let mut before = std::mem::take(&mut self.written);
        for object in objects {
            let written = self.write_one(wanted, object, &mut before).await;
            written.with_context(|| format!("cannot write {} {}", object.kind, object.name))?;
        }
        Ok(())
    }

    async fn write_one(
        &mut self,
        wanted: &ClassRequest,
        object: &Object,
        before: &mut BTreeMap<Option<String>, [Value; 2]>,
    ) -> Result<()> {
        let GroupVersion { group, version } = object.api_version.parse()?;
        let kind = GroupVersionKind::gvk(&group, &version, &object.kind);
        let resource = ApiResource::from_gvk_with_plural(&kind, &object.plural);
        let api: Api<DynamicObject> = match &*object.namespace {
            "" => Api::all_with(self.client.clone(), &resource),
            namespace => Api::namespaced_with(self.client.clone(), namespace, &resource),
        };
        let live = api.get_opt(&object.name).await.map_err(explain)?;
        let Some(spec) = &object.spec else {
            if live.is_some() {
                api.delete(&object.name, &Default::default()).await.map_err(explain)?;
            }
            return Ok(());
        };
        let spec: Value = serde_json::from_str(spec)?;
        let params = PostParams { field_manager: Some(FIELD_MANAGER.into()), dry_run: false };
        let mut new = live.clone().unwrap_or_else(|| DynamicObject::new(&object.name, &resource));
        let had = std::mem::replace(&mut new.data["spec"], spec.clone());
        if !object.outlives_class {
            new.metadata.owner_references = Some(vec![owner(wanted)]);
        }
        let stored = match live {
            Some(live) if live.metadata.deletion_timestamp.is_some() => {
                bail!("it is being deleted")
            }
            Some(live) if before.remove(&live.metadata.uid) == Some([spec.clone(), had]) => {
                Ok(live)
            }
            Some(_) => api.replace(&object.name, &params, &new).await,
            None => api.create(&params, &new).await,
        };
        let stored = stored.map_err(explain)?;
        self.written.insert(stored.metadata.uid, [spec, stored.data["spec"].clone()]);
        Ok(())
    }
}

fn owner(wanted: &ClassRequest) -> OwnerReference {
    let ApiResource { api_version, kind, .. } = Kind::Class.resource();
    let (name, uid) = (wanted.class.name.clone(), wanted.class_uid.clone().unwrap_or_default());
    OwnerReference { api_version, kind, name, uid, ..OwnerReference::default() }
}

fn explain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) if status.code == 404 => {
            anyhow::anyhow!("its CRD or its namespace is missing. Install the backend.")
        }
        kube::Error::Api(status) => anyhow::anyhow!("{}", status.message),
        other => other.into(),
    }
}
