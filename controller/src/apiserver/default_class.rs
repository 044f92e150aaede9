//! Makes the class `public` from the chart's values. Helm cannot: it would have to install an
//! object in the same step as its CRD.

use anyhow::Result;
use kube::Client;
use kube::api::{Patch, PatchParams, PostParams};
use lodestone_api::DEFAULT_CLASS_ANNOTATION;
use serde_json::json;

use crate::object::Kind;
use crate::write::difference;

const NAME: &str = "public";
/// Records the spec that the chart's values last produced. Only the difference from it is written,
/// so an admin's own edits are kept.
const VALUES_ANNOTATION: &str = "network.cozystack.io/chart-values";

pub async fn apply(
    client: &Client,
    addresses: &[String],
    auto_claim: bool,
    bgp: bool,
) -> Result<()> {
    let api = super::untyped(client, Kind::Class, "");
    let mut spec = json!({"parameters": {"addresses": addresses}});
    if auto_claim {
        spec["autoClaim"] = json!({"namespaceSelector": {}});
    }
    if bgp {
        spec["parameters"]["bgp"] = json!({});
    }
    let values = spec.to_string();
    let Some(class) = api.get_opt(NAME).await? else {
        let resource = Kind::Class.resource();
        let annotations = json!({VALUES_ANNOTATION: values, DEFAULT_CLASS_ANNOTATION: "true"});
        let class = serde_json::from_value(json!({
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            "metadata": {"name": NAME, "annotations": annotations},
            "spec": spec,
        }))?;
        api.create(&PostParams::default(), &class).await?;
        return Ok(());
    };
    let applied =
        class.json["metadata"]["annotations"][VALUES_ANNOTATION].as_str().unwrap_or_default();
    if applied != values {
        let patch = json!({
            "metadata": {"annotations": {VALUES_ANNOTATION: values}},
            "spec": difference(serde_json::from_str(applied).unwrap_or_default(), spec),
        });
        api.patch(NAME, &PatchParams::default(), &Patch::Merge(patch)).await?;
    }
    Ok(())
}
