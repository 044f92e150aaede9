//! What is shipped beside the binaries: the examples, the demo for kind, and the health rules.

use std::fs;

use anyhow::ensure;
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use lodestone_tests::manifest::{Manifest, claim};
use lodestone_tests::{Host, Scenario, eventually, unblock};
use serde_json::{Value, json};
use xtask::demo::Demo;
use xtask::lab::admin_kubeconfig;
use xtask::process::{Run, command};
use xtask::workspace;

use crate::steps::*;

/// The examples are applied as dry runs, because their classes and peers would disturb the lab.
#[tokio::test]
async fn the_api_server_takes_every_example() {
    let scenario = Scenario::shared().await;
    let files = ["docs", "deploy/examples"]
        .into_iter()
        .flat_map(|dir| fs::read_dir(workspace::root().join(dir)).unwrap());
    let mut examples = Vec::new();
    for path in files
        .map(|entry| entry.unwrap().path())
        .chain([workspace::root().join("README.md")])
        .filter(|path| path.is_file())
    {
        let text = fs::read_to_string(&path).unwrap();
        let blocks = text.split("```yaml\n").skip(1).map(|rest| rest.split("```").next().unwrap());
        let blocks: Vec<_> =
            if path.extension().unwrap() == "yaml" { vec![&*text] } else { blocks.collect() };
        examples.extend(
            blocks
                .into_iter()
                .filter(|block| block.contains("kind: "))
                .map(|block| (path.clone(), block.to_owned())),
        );
    }
    assert!(examples.len() > 12, "only {} were found", examples.len());
    for (path, example) in examples {
        let applied = scenario
            .feed_kubectl(&["apply", "--dry-run=server", "--validate=strict", "-f-"], &example)
            .await;
        applied.unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    }
}

#[tokio::test]
async fn the_main_story_needs_only_a_kubeconfig_and_a_command() {
    let scenario = Scenario::shared().await;
    let (kubeconfig, client) = (admin_kubeconfig(), Host::Client.netns_path());
    let kubectl = [
        "kubectl".into(),
        format!("--kubeconfig={}", kubeconfig.display()),
        format!("--namespace={}", scenario.name()),
    ];
    let demo = Demo::new(kubectl, ["nsenter".into(), format!("--net={}", client.display())]);
    unblock(move || demo.main_story()).await.unwrap();
}

#[tokio::test]
async fn a_held_claim_is_healthy_to_argo_cd_and_flux_and_a_pending_one_is_not() {
    let scenario = Scenario::shared().await;
    scenario.create(claim("held")).await;
    scenario.create(claim("pending").class(&scenario.unique("absent"))).await;
    scenario.until_bound("held").await;
    until_refused(&scenario, "pending", "ClassNotFound").await;

    let rules: Value = serde_saphyr::from_str(
        shipped("argocd-cm.yaml")["data"]["resource.customizations"].as_str().unwrap(),
    )
    .unwrap();
    let rule = rules["network.cozystack.io/*"]["health.lua"].as_str().unwrap();
    for (object, health) in
        [("pipc/held", "Healthy"), ("pipc/pending", "Progressing"), ("pipclass/public", "Healthy")]
    {
        let object =
            serde_json::from_str(&scenario.kubectl(&["get", object, "-ojson"]).await.unwrap())
                .unwrap();
        let script =
            format!("obj = {}\nio.write((function()\n{rule}\nend)().status)", lua(&object));
        assert_eq!(command(workspace::check_tool("lua")).arg("-").feed(&script).unwrap(), health);
    }

    // The API server has the same CEL as Flux, so an admission policy can evaluate Flux's rule.
    let (name, flux) = (scenario.unique("flux"), shipped("flux.yaml"));
    let [current, failed] = ["current", "failed"]
        .map(|field| flux["spec"]["healthCheckExprs"][0][field].as_str().unwrap());
    let expression = format!(
        "[dyn(object).status].all(status, [dyn(object).metadata].all(metadata, ({current}) && !({failed})))"
    );
    let claims = json!({
        "apiGroups": ["network.cozystack.io"],
        "apiVersions": ["*"],
        "resources": ["publicipclaims"],
        "operations": ["UPDATE"],
    });
    let policy = json!({
        "matchConstraints": {"resourceRules": [claims], "namespaceSelector": only(&scenario)},
        "matchConditions": [{"name": "dry", "expression": "request.dryRun"}],
        "validations": [{"expression": expression, "message": "it is not healthy"}],
    });
    scenario.create(Manifest::<ValidatingAdmissionPolicy>::new(&name).spec(policy)).await;
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    scenario.create(Manifest::<ValidatingAdmissionPolicyBinding>::new(&name).spec(binding)).await;
    let judge =
        async |claim| scenario.kubectl(&["label", "pipc", claim, "a=b", "--dry-run=server"]).await;
    eventually("the rule finds the pending claim unhealthy", async || {
        let verdict = judge("pending").await;
        ensure!(
            verdict.as_ref().is_err_and(|error| error.to_string().contains("it is not healthy")),
            "{verdict:?}"
        );
        Ok(())
    })
    .await;
    judge("held").await.unwrap();
    scenario.delete::<ValidatingAdmissionPolicyBinding>(&name).await;
    scenario.delete::<ValidatingAdmissionPolicy>(&name).await;
}

fn shipped(file: &str) -> Value {
    serde_saphyr::from_slice(&fs::read(workspace::root().join("deploy/gitops").join(file)).unwrap())
        .unwrap()
}

fn lua(value: &Value) -> String {
    match value {
        Value::Null => "nil".into(),
        Value::Array(items) => {
            format!("{{{}}}", items.iter().map(|item| lua(item) + ",").collect::<String>())
        }
        Value::Object(fields) => format!(
            "{{{}}}",
            fields
                .iter()
                .map(|(key, value)| format!("[{key:?}] = {},", lua(value)))
                .collect::<String>()
        ),
        plain => plain.to_string(),
    }
}
