//! Checks that the files generated from the types are up to date. `REGENERATE=1` rewrites them.

mod reasons;
mod reference;

use std::path::Path;
use std::{env, fs};

use kube::CustomResourceExt;
use lodestone_api::{
    EgressIdentity, PublicIP, PublicIPClaim, PublicIPClass, PublicIPNode, PublicIPPeer,
};
use serde_json::{Value, json};

const HOW: &str = "REGENERATE=1 cargo xtask test unit";
const SCHEMA: &str = "/spec/versions/0/schema/openAPIV3Schema";

fn crds() -> [Value; 6] {
    [
        PublicIPClaim::crd(),
        EgressIdentity::crd(),
        PublicIP::crd(),
        PublicIPClass::crd(),
        PublicIPPeer::crd(),
        PublicIPNode::crd(),
    ]
    .map(|crd| {
        let mut crd = json!(crd);
        // Helm must keep the CRDs on uninstall, because deleting one deletes every PublicIP or
        // claim.
        crd["metadata"]["annotations"] = json!({"helm.sh/resource-policy": "keep"});
        let schema = crd.pointer_mut(SCHEMA).unwrap();
        let spec = &mut schema["properties"]["spec"];
        if spec.get("required").is_none() {
            // A spec with no required field may be left out. Its default must pass its CEL rules,
            // so it has the fields' defaults.
            let fields = spec["properties"].as_object().unwrap().iter();
            let defaults =
                fields.filter_map(|(name, field)| Some((name, field.get("default")?.clone())));
            spec["default"] = defaults.collect();
            schema.as_object_mut().unwrap().remove("required");
        }
        tidy(&mut crd);
        crd
    })
}

/// Unwraps doc comments, and drops the empty lists that GitOps tools would show as drift.
fn tidy(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(tidy),
        Value::Object(fields) => {
            fields.retain(|_, field| field.as_array().is_none_or(|items| !items.is_empty()));
            if let Some(Value::String(text)) = fields.get_mut("description") {
                *text = unwrap_lines(text);
            }
            fields.values_mut().for_each(tidy);
        }
        _ => {}
    }
}

fn unwrap_lines(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn assert_fresh(path: &str, content: &str) {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path);
    if env::var_os("REGENERATE").is_some() {
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, content).unwrap();
    }
    assert!(fs::read_to_string(file).is_ok_and(|old| old == content), "{path} is stale: run {HOW}");
}

#[test]
fn the_charts_crds_match_the_types() {
    for crd in crds() {
        let plural = crd["spec"]["names"]["plural"].as_str().unwrap();
        let yaml = serde_saphyr::to_string(&crd).unwrap();
        assert_fresh(
            &format!("deploy/chart/templates/crds/{plural}.yaml"),
            &format!("# Generated from api/src by `{HOW}`.\n{yaml}"),
        );
    }
}

#[test]
fn the_api_reference_matches_the_types() {
    assert_fresh("docs/api.md", &reference::page(&crds()));
}

#[test]
fn the_page_of_reasons_matches_the_enum() {
    assert_fresh("docs/reasons.md", &reasons::page());
}
