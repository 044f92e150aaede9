//! An object of any kind as JSON, without `managedFields` and kubectl's last-applied annotation,
//! which are large and which nothing here reads.

use std::borrow::Cow;

use kube::Resource;
use kube::api::{ApiResource, DynamicObject, ObjectMeta};
use kube::core::DynamicResourceScope;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Parts")]
pub struct JsonObject {
    pub json: Value,
    /// Holds only the resource version, which is all that a watch needs.
    metadata: ObjectMeta,
}

#[derive(Deserialize)]
struct Parts {
    metadata: Metadata,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Deserialize)]
struct Metadata {
    /// This field is often most of the object, so it is skipped while parsing.
    #[serde(rename = "managedFields")]
    _managed_fields: Option<IgnoredAny>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl From<Parts> for JsonObject {
    fn from(Parts { metadata: Metadata { rest: mut own, .. }, mut rest }: Parts) -> Self {
        if let Some(Value::Object(annotations)) = own.get_mut("annotations") {
            annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        }
        let resource_version = own.get("resourceVersion").and_then(Value::as_str).map(String::from);
        rest.insert("metadata".into(), own.into());
        Self {
            json: rest.into(),
            metadata: ObjectMeta { resource_version, ..ObjectMeta::default() },
        }
    }
}

impl Serialize for JsonObject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(serializer)
    }
}

impl Resource for JsonObject {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::kind(resource)
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::group(resource)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::version(resource)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::plural(resource)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
