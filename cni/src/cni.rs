//! The hook as a chained CNI plugin.

use std::env;

use anyhow::{Context, Result};
use lodestone_cni::{Annotations, Attachment, Interface, POD_LINK, Settings};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::admit::StartingPod;

const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
const TRY_AGAIN_LATER: u32 = 11;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Input {
    #[serde(flatten)]
    settings: Settings,
    prev_result: Value,
    #[serde(default)]
    runtime_config: Annotations,
}

/// Returns what to print, on success and on failure.
pub fn run(command: &str, input: Value) -> Result<Value, Value> {
    let version = input["cniVersion"].clone();
    match command {
        "ADD" => add(input).map_err(|error| {
            let message = format!("Lodestone: {error:#}");
            json!({"cniVersion": version, "code": TRY_AGAIN_LATER, "msg": message})
        }),
        "VERSION" => Ok(json!({"cniVersion": version, "supportedVersions": VERSIONS})),
        // Other commands need no action, as the agent notices when a pod's link is deleted.
        _ => Ok(Value::Null),
    }
}

fn add(input: Value) -> Result<Value> {
    let Input { settings, prev_result, runtime_config } = serde_json::from_value(input)?;
    let [arguments, sandbox, link] = ["CNI_ARGS", "CNI_CONTAINERID", "CNI_IFNAME"]
        .map(|name| env::var(name).unwrap_or_default());
    let arguments: Vec<_> = arguments.split(';').filter_map(|pair| pair.split_once('=')).collect();
    let result =
        serde_json::from_value(prev_result.clone()).context("the previous plugin's result")?;
    if let Some(attachment) = Attachment::new(&arguments, result).filter(|_| link == POD_LINK) {
        StartingPod { sandbox, attachment, labels: None, annotations: runtime_config.of_pod }
            .admit(Interface::Cni, &settings)?;
    }
    Ok(prev_result)
}
