//! Reads a class's parameters, and refuses those that a backend would ignore.

use lodestone_api::Parameters;
use serde_json::Value;
use tonic::Status;

use crate::contract::Class;

/// Parses the class's parameters. `known` lists the fields that the backend honours, such as
/// `nodeSelector` or `options.region`.
pub fn parameters(class: &Class, known: &[&str]) -> Result<Parameters, Status> {
    let unreadable = |error| Status::invalid_argument(format!("spec.parameters: {error}"));
    let all: Value = serde_json::from_str(&class.parameters).map_err(unreadable)?;
    let known = [&["addresses", "exclude"], known].concat();
    match unknown(&all, "", &known) {
        Some(field) => Err(Status::invalid_argument(format!(
            "remove spec.parameters.{field}. It takes only {}.",
            known.join(", ")
        ))),
        None => serde_json::from_value(all).map_err(unreadable),
    }
}

fn unknown(fields: &Value, prefix: &str, known: &[&str]) -> Option<String> {
    fields.as_object()?.iter().find_map(|(name, value)| {
        let (path, within) = (format!("{prefix}{name}"), format!("{prefix}{name}."));
        if known.contains(&&*path) {
            None
        } else if name == "options" || known.iter().any(|one| one.starts_with(&within)) {
            unknown(value, &within, known)
        } else {
            Some(path)
        }
    })
}

pub(crate) fn option<'a>(parameters: &'a Parameters, name: &str) -> Option<&'a str> {
    parameters.options.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
}

/// Reads a required option in lower case. Its characters are restricted, because it becomes part of
/// a URL or an annotation.
pub(crate) fn identifier(parameters: &Parameters, name: &str) -> Result<String, Status> {
    let is_plain =
        |value: &&str| value.chars().all(|c| c.is_ascii_alphanumeric() || "-.:".contains(c));
    option(parameters, name).filter(is_plain).map(str::to_ascii_lowercase).ok_or_else(|| {
        Status::invalid_argument(format!("set spec.parameters.options.{name} to one ID."))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_that_the_backend_would_ignore_is_named() {
        let read = |fields: Value| {
            let class = Class { parameters: fields.to_string(), ..Class::default() };
            parameters(&class, &["bgp.localPref"]).map(drop).map_err(|e| e.message().to_owned())
        };
        assert_eq!(read(json!({"addresses": ["192.0.2.1"], "bgp": {"localPref": 7}})), Ok(()));
        for (fields, name) in [
            (json!({"fastPath": true}), "fastPath"),
            (json!({"l2": {}}), "l2"),
            (json!({"bgp": {"aggregates": []}}), "bgp.aggregates"),
            (json!({"options": {"regoin": "x"}}), "options.regoin"),
        ] {
            assert!(
                read(fields).unwrap_err().starts_with(&format!("remove spec.parameters.{name}."))
            );
        }
    }
}
