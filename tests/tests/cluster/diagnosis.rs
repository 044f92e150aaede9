//! `kubectl publicip explain`, `doctor` and `verify` find what is broken.

use anyhow::ensure;
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::{Api, ResourceExt};
use lodestone_api::PublicIP;
use lodestone_tests::manifest::{claim, identity, load_balancer, service, toolbox};
use lodestone_tests::{Class, Host, Namespace, Netns, PluginOutput, Scenario, eventually};
use serde_json::json;

use crate::steps::*;

/// Waits until `command` fails with `link` as the first broken check, and `text` in its message.
pub async fn until_blamed(user: &Namespace, command: &str, link: &str, text: &str) {
    eventually(&format!("{command} blames {link}"), async || {
        let output = user.publicip(command).await;
        let error = output.stderr.lines().last().unwrap_or_default();
        ensure!(
            output.status == Some(1)
                && error.starts_with(&format!("error: {link}: "))
                && error.contains(text),
            "{output:?}"
        );
        Ok(())
    })
    .await
}

fn states(output: &PluginOutput) -> Vec<String> {
    let findings = output.json()["items"].as_array().unwrap().clone();
    findings
        .iter()
        .map(|one| format!("{} {}", one["check"].as_str().unwrap(), one["state"].as_str().unwrap()))
        .collect()
}

#[tokio::test]
async fn explain_names_the_first_broken_link_until_none_is_left() {
    let scenario = Scenario::shared().await;
    let tenant = scenario.tenant("tenant").await;
    tenant.create(claim("orphan").class(&scenario.unique("absent"))).await;
    until_blamed(&tenant, "explain orphan", "class", "does not exist").await;

    let class = Class::on(&scenario, &[Host::Node(9)]).await;
    tenant.create(class.claim("web")).await;
    until_blamed(&tenant, "explain web", "attachment", "Nothing names it").await;
    tenant.create(service("web").claiming("web")).await;
    until_blamed(
        &tenant,
        "explain web",
        "attachment",
        "service/web: It is not of type LoadBalancer",
    )
    .await;
    tenant.patch::<Service>("web", json!({"spec": {"type": "LoadBalancer"}})).await;
    until_blamed(&tenant, "explain web", "attracting node", "nodeSelector").await;
    class.allow(&scenario.nodes()).await;
    until_blamed(&tenant, "explain web", "endpoints", "selects app=web, which no pod has").await;
    tenant.create(toolbox("web")).await;
    let address = tenant.until_ready("web").await[0];

    scenario.create(load_balancer("squatter")).await;
    write_ingress(&scenario, "squatter", &[address]).await;
    until_blamed(&scenario, &format!("explain {address}"), "address", "squatter").await;
    scenario.delete::<Service>("squatter").await;
    eventually("every link holds", async || {
        let states = states(&scenario.publicip("explain web -o json").await);
        let links = [
            "class",
            "claim",
            "attachment",
            "attracting node",
            "standby",
            "standby",
            "endpoints",
            "drops",
        ];
        ensure!(states == links.map(|link| format!("{link} ok")), "{states:?}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn explain_warns_of_a_wrong_target_port_and_of_an_identity_with_no_pod() {
    let scenario = Scenario::shared().await;
    scenario.create(claim("web").spec(json!({"sharing": "Shared"}))).await;
    scenario.create(toolbox("web").container(json!({"ports": [{"containerPort": 8080}]}))).await;
    let ports = json!({"ports": [{"port": 80, "targetPort": 8000}]});
    scenario.create(load_balancer("web").spec(ports).claiming("web")).await;
    let typo = json!({"podSelector": {"matchLabels": {"app": "wbe"}}});
    scenario.create(identity("web").spec(typo)).await;
    eventually("explain warns of both", async || {
        let report = scenario.publicip("explain web").await.stdout;
        let line = report.lines().find(|line| line.starts_with("warning  endpoints"));
        let hints = ["80 to 8000, and its pods declare only 8080", "app=wbe, which no pod has"];
        ensure!(hints.iter().all(|hint| line.is_some_and(|line| line.contains(hint))), "{report}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn doctor_finds_a_rival_a_short_mtu_and_a_missing_policy() {
    let scenario = Scenario::exclusive().await;
    scenario.create(claim("web").dual()).await;
    deploy(&scenario, "web", "web").await;
    let addresses = scenario.until_ready("web").await;
    // Earlier scenarios' broken classes may still be on their way out.
    let until_finds = async |broken: &[&str]| {
        eventually(&format!("doctor finds {broken:?}"), async || {
            let output = scenario.publicip("doctor -o json").await;
            let mut states = states(&output);
            ensure!(
                states.contains(&"node3 kernel ok".into())
                    && states.iter().all(|one| !one.ends_with("unknown")),
                "{output:?}"
            );
            states.retain(|state| state.ends_with("broken") && !state.starts_with("class "));
            ensure!(states == broken, "{output:?}");
            Ok(output.stdout)
        })
        .await
    };
    assert!(until_finds(&[]).await.contains("eth0 uses XDP"));

    let (control, node) = (Netns::from(Host::Control), Netns::from(Host::Node(2)));
    let rival = |address, flags| {
        let address = format!("{address} dev eth0");
        control.change(&format!("address add {address} {flags}"), &format!("address del {address}"))
    };
    let _rivals = [rival(addresses[0], ""), rival(addresses[1], "nodad preferred_lft 0")];
    let _short = node.change("link set eth0 mtu 1400", "link set eth0 mtu 1500");
    scenario
        .kubectl(&["delete", "validatingadmissionpolicybinding", "lodestone-addresses"])
        .await
        .unwrap();
    let found = until_finds(&[
        "admission broken",
        "node2 MTU broken",
        "rival announcer broken",
        "rival announcer broken",
    ])
    .await;
    assert!(found.contains(&Host::Control.mac().to_string()), "{found}");
}

#[tokio::test]
async fn verify_proves_the_product_and_leaves_nothing_behind() {
    let scenario = Scenario::shared().await;
    let class = Class::on(&scenario, &scenario.nodes()).await;
    let command = format!("verify --node node2 --class {} -o json", class.name());
    // The lab's CNI enforces no NetworkPolicy, so the scenario adds the netfilter rule itself.
    let enforce = async {
        let policies = Api::<NetworkPolicy>::all(scenario.client());
        let namespace = eventually("verify makes a policy", async || {
            let all = policies
                .list(&Default::default())
                .await?
                .into_iter()
                .filter_map(|policy| policy.namespace());
            anyhow::Context::context(
                all.into_iter().find(|name| name.starts_with("lodestone-verify-")),
                "there is none",
            )
        });
        let pod: Pod = scenario.in_namespace(&namespace.await).get("server").await;
        let rule = format!("ip daddr {} drop", pod.status.unwrap().pod_ip.unwrap());
        Netns::from(Host::Node(2)).add_table(
            "inet verified",
            &format!("chain deny {{ type filter hook forward priority 0; {rule}; }}"),
        )
    };
    let (output, _rule) = tokio::join!(scenario.publicip_on(Host::Client, &command, ""), enforce);
    let checks = ["ingress", "client address", "outbound identity", "NetworkPolicy", "clean-up"];
    assert_eq!(states(&output), checks.map(|check| format!("{check} ok")), "{output:?}");
    eventually("its address is gone", async || {
        let all = scenario.api::<PublicIP>().list(&Default::default()).await?;
        ensure!(all.iter().all(|public_ip| public_ip.spec.class_name != class.name()), "it is not");
        Ok(())
    })
    .await;
}
