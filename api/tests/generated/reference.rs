//! Renders CRDs as the Markdown of `docs/api.md`.

use serde_json::Value;

use crate::{HOW, SCHEMA};

pub fn page(crds: &[Value]) -> String {
    let mut page = format!(
        "# API reference\n\nAll kinds are in `network.cozystack.io/v1alpha1`. \
         This page is generated from `api/src` by `{HOW}`.\n"
    );
    for crd in crds {
        let (names, schema) = (&crd["spec"]["names"], crd.pointer(SCHEMA).unwrap());
        page += &format!(
            "\n## {}\n\n{}\n\nScope: {}. Short name: `{}`.\n\n\
             | Field | Type | Description |\n| --- | --- | --- |\n",
            text(&names["kind"]),
            text(&schema["description"]),
            text(&crd["spec"]["scope"]),
            text(&names["shortNames"][0]),
        );
        rows(&mut page, "", schema);
    }
    page
}

fn rows(page: &mut String, prefix: &str, object: &Value) {
    for (name, field) in object["properties"].as_object().into_iter().flatten() {
        let path = format!("{prefix}{name}");
        let element = field.get("items").unwrap_or(field);
        let list = if field.get("items").is_some() { "[]" } else { "" };
        let standard = standard_type(element);
        let mut about = text(&field["description"]).to_owned();
        assert!(!about.is_empty(), "{path} needs a doc comment");
        if let Some(default) = field["default"].as_str() {
            about += &format!(" Default: `{default}`.");
        }
        if object["required"].as_array().is_some_and(|all| all.contains(&name.as_str().into())) {
            about += " Required.";
        }
        let kind = standard.map_or_else(|| own_type(element), String::from);
        *page += &format!("| `{path}` | {kind}{list} | {about} |\n");
        if standard.is_none() {
            rows(page, &format!("{path}{list}."), element);
        }
    }
}

/// Names a Kubernetes type, whose fields are left out because Kubernetes documents them.
fn standard_type(schema: &Value) -> Option<&'static str> {
    [("matchLabels", "LabelSelector"), ("lastTransitionTime", "Condition")]
        .into_iter()
        .find_map(|(field, name)| schema["properties"].get(field).map(|_| name))
}

fn own_type(schema: &Value) -> String {
    let Some(choices) = schema["enum"].as_array() else { return text(&schema["type"]).into() };
    let choices = choices.iter().filter_map(Value::as_str).map(|choice| format!("`{choice}`"));
    choices.collect::<Vec<_>>().join(", ")
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
