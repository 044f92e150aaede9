//! Who may choose a Service's address. Writes that only test the policy are dry runs.

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::rbac::v1::{ClusterRoleBinding, Role, RoleBinding};
use kube::api::{Patch, PatchParams};
use lodestone_api::CLAIM_ANNOTATION;
use lodestone_tests::manifest::{Manifest, class, load_balancer};
use lodestone_tests::{Host, Namespace, Object, Scenario, eventually};
use serde_json::{Value, json};
use xtask::lab::NAMESPACE;
use xtask::process::Run;

const IN_CLASS: &str = "203.0.113.254";
const OUTSIDE: &str = "198.51.100.77";
const PIN: &str = "metallb.io/loadBalancerIPs";

const ADDRESS_ANNOTATIONS: [&str; 6] = [
    PIN,
    "metallb.universe.tf/loadBalancerIPs",
    "lbipam.cilium.io/ips",
    "io.cilium/lb-ipam-ips",
    "kube-vip.io/loadbalancerIPs",
    "eip.openelb.kubesphere.io/v1alpha1",
];
const OTHER_ANNOTATIONS: [&str; 11] = [
    "metallb.io/address-pool",
    "metallb.io/allow-shared-ip",
    "metallb.universe.tf/address-pool",
    "metallb.universe.tf/allow-shared-ip",
    "lbipam.cilium.io/sharing-key",
    "lbipam.cilium.io/sharing-cross-namespace",
    "io.cilium/lb-ipam-sharing-key",
    "io.cilium/lb-ipam-sharing-cross-namespace",
    "eip.openelb.kubesphere.io/v1alpha2",
    "service.beta.kubernetes.io/aws-load-balancer-eip-allocations",
    "networking.gke.io/load-balancer-ip-addresses",
];

#[tokio::test]
async fn a_tenant_cannot_choose_an_address_and_is_told_what_to_write() {
    let scenario = Scenario::shared().await;
    let tenant = scenario.tenant("tenant").await;
    tenant.create(load_balancer("web")).await;
    until_refused(&tenant, &pin(OUTSIDE), PIN).await;

    let others = OTHER_ANNOTATIONS.map(|key| (key, annotation(key, "anything")));
    for (field, change) in ways_to_pin(OUTSIDE).into_iter().chain(others) {
        let refusal = refused(&tenant, &change, field).await.unwrap();
        assert!(
            refusal.contains("PublicIPClaim") && refusal.contains(CLAIM_ANNOTATION),
            "{refusal}"
        );
        let created = tenant.try_create(load_balancer("new").with(change)).await;
        assert!(created.unwrap_err().to_string().contains(field));
    }
    verdict(&tenant, &annotation(CLAIM_ANNOTATION, "web")).await.unwrap();
}

#[tokio::test]
async fn a_service_that_has_a_pin_stays_editable() {
    let scenario = Scenario::shared().await;
    let tenant = scenario.tenant("tenant").await;
    let pinned = json!({"loadBalancerIP": OUTSIDE, "externalIPs": [OUTSIDE, "198.51.100.78"]});
    scenario.create(load_balancer("web").annotated(PIN, OUTSIDE).spec(pinned)).await;

    // The tenant cannot change the pins or add to them.
    until_refused(&tenant, &pin(IN_CLASS), PIN).await;
    refused(&tenant, &json!({"spec": {"loadBalancerIP": IN_CLASS}}), "spec.loadBalancerIP")
        .await
        .unwrap();
    let one_more = json!({"spec": {"externalIPs": [OUTSIDE, IN_CLASS]}});
    refused(&tenant, &one_more, "spec.externalIPs").await.unwrap();

    // The tenant can change everything else, and can remove pins.
    for change in [
        json!({"spec": {"selector": {"app": "other"}, "ports": [{"port": 443}]}}),
        annotation("example.com/owner", "web team"),
        json!({"spec": {"externalIPs": [OUTSIDE]}}),
        json!({"spec": {"externalIPs": null, "loadBalancerIP": null}}),
        json!({"metadata": {"annotations": null}}),
    ] {
        tenant.patch::<Service>("web", change).await;
    }
    tenant.delete::<Service>("web").await;
}

#[tokio::test]
async fn a_write_to_the_status_cannot_carry_a_pin() {
    let scenario = Scenario::shared().await;
    let tenant = scenario.tenant("tenant").await;
    tenant.create(load_balancer("web")).await;
    let rules =
        json!([{"apiGroups": [""], "resources": ["services/status"], "verbs": ["get", "patch"]}]);
    scenario.create(Manifest::<Role>::new("status").with(json!({"rules": rules}))).await;
    let subject = json!({"kind": "ServiceAccount", "name": "tenant"});
    scenario.create(binding::<RoleBinding>("status", ("Role", "status"), subject)).await;

    let patch = pin(OUTSIDE).to_string();
    let write =
        ["patch", "service/web", "--subresource=status", "--dry-run=server", "--patch", &patch];
    eventually("the policy refuses the pin", async || {
        says(tenant.kubectl(&write).await, ": remove the")
    })
    .await;
}

#[tokio::test]
async fn the_controller_is_known_by_its_namespace_and_name() {
    let scenario = Scenario::shared().await;
    scenario.create(load_balancer("web")).await;

    let namesake = scenario.tenant("lodestone-controller").await;
    until_refused(&namesake, &pin(OUTSIDE), PIN).await;

    let subject =
        json!({"kind": "ServiceAccount", "name": "lodestone-controller", "namespace": NAMESPACE});
    scenario.create(binding::<RoleBinding>("controller", ("ClusterRole", "edit"), subject)).await;
    let controller = scenario.in_namespace(NAMESPACE).acting_as("lodestone-controller").await;
    until_admitted(&controller.in_namespace(scenario.name()), &pin(IN_CLASS)).await;
}

#[tokio::test]
async fn cluster_admins_are_allowed_only_if_they_are_people() {
    let scenario = Scenario::shared().await;
    scenario.create(load_balancer("web")).await;
    let robot = scenario.tenant("robot").await;
    let (admin, owner) = (scenario.unique("admin"), scenario.unique("owner"));
    let robot_subject =
        json!({"kind": "ServiceAccount", "name": "robot", "namespace": scenario.name()});
    let (everything, user) =
        (("ClusterRole", "cluster-admin"), |name| json!({"kind": "User", "name": name}));
    scenario
        .create(binding::<ClusterRoleBinding>(&scenario.unique("robot"), everything, robot_subject))
        .await;
    scenario.create(binding::<RoleBinding>("owner", everything, user(&owner))).await;
    scenario.create(binding::<ClusterRoleBinding>(&admin, everything, user(&admin))).await;

    let pin_as = async |user: &str| {
        let (user, pin) = (format!("--as={user}"), format!("{PIN}={IN_CLASS}"));
        scenario.kubectl(&["annotate", "service/web", &pin, &user, "--dry-run=server"]).await
    };
    eventually("the cluster's admin is admitted", async || pin_as(&admin).await).await;
    let all_in_one_namespace = async || says(pin_as(&owner).await, ": remove the");
    eventually("the namespace's owner is refused", all_in_one_namespace).await;
    robot.kubectl(&["auth", "can-i", "*", "*", "--all-namespaces"]).await.unwrap();
    refused(&robot, &pin(IN_CLASS), PIN).await.unwrap();
}

#[tokio::test]
async fn the_allowlist_takes_system_accounts_and_groups() {
    let scenario = Scenario::exclusive().await;
    scenario.create(load_balancer("web")).await;
    let (system, tenant) = (scenario.tenant("system").await, scenario.tenant("tenant").await);
    let platform = scenario.another_namespace("platform").await;
    platform.create(load_balancer("web")).await;
    let member = platform.tenant("member").await;

    scenario
        .helm_upgrade(&[
            &format!("admission.allow.serviceAccounts={{{}/system}}", scenario.name()),
            &format!("admission.allow.groups={{system:serviceaccounts:{}}}", platform.name()),
            "admission.allow.clusterAdmins=false",
            "admission.extraAnnotations.other={example.com/pool}",
        ])
        .await;
    until_admitted(&system, &pin(IN_CLASS)).await;
    verdict(&member, &pin(IN_CLASS)).await.unwrap();
    refused(&tenant, &pin(IN_CLASS), PIN).await.unwrap();
    refused(&scenario, &pin(IN_CLASS), PIN).await.unwrap();
    refused(&tenant, &annotation("example.com/pool", "gold"), "example.com/pool").await.unwrap();

    // The next scenario may write as admin at once, so the default must be back in force by then.
    scenario.helm_upgrade(&[]).await;
    until_admitted(&scenario, &pin(IN_CLASS)).await;
}

#[tokio::test]
async fn a_gitops_account_pins_only_addresses_outside_every_class() {
    let scenario = Scenario::exclusive().await;
    scenario.create(load_balancer("web")).await;
    let second = scenario.unique("class");
    scenario.create(class(&second, &["192.0.2.10-192.0.2.20"])).await;
    let flux = scenario.tenant("flux").await;
    let account = format!("{{{}/flux}}", scenario.name());
    // A GitOps account stays restricted even if it is also on the allowlist.
    let settings = ["gitOpsServiceAccounts", "allow.serviceAccounts"]
        .map(|key| format!("admission.{key}={account}"));
    scenario.helm_upgrade(&[&settings[0], &settings[1]]).await;
    until_refused(&flux, &pin(IN_CLASS), "PublicIPClass public").await;
    until_admitted(&flux, &pin(OUTSIDE)).await;

    for (_, change) in ways_to_pin(OUTSIDE) {
        verdict(&flux, &change).await.unwrap();
    }
    for (_, change) in ways_to_pin(IN_CLASS) {
        refused(&flux, &change, "PublicIPClass public").await.unwrap();
    }
    for key in OTHER_ANNOTATIONS {
        refused(&flux, &annotation(key, OUTSIDE), "only literal addresses").await.unwrap();
    }
    for outside in ["192.0.2.9", "192.0.2.21", "203.0.113.127, 2001:db8:113::2:0"] {
        verdict(&flux, &pin(outside)).await.unwrap();
    }
    for (value, reason) in [
        ("192.0.2.10", &*second),
        ("192.0.2.20", &second),
        ("198.51.100.77,203.0.113.254", "PublicIPClass public"),
        ("198.51.100.77 ,\t203.0.113.254\n", "PublicIPClass public"),
        ("2001:db8:113::1:5", "PublicIPClass public"),
        ("2001:0DB8:0113:0:0:0:0001:0005", "PublicIPClass public"),
        ("2001:db8:113::0.1.0.5", "PublicIPClass public"),
        ("::ffff:203.0.113.254", "not a plain IP address"),
        ("::ffff:cb00:71fe", "not a plain IP address"),
        ("203.000.113.254", "not a plain IP address"),
        ("3405803006", "not a plain IP address"),
        ("203.0.113.254/32", "not a plain IP address"),
        ("2001:db8:113::1:5%eth0", "not a plain IP address"),
        ("198.51.100.77 203.0.113.254", "not a plain IP address"),
        ("198.51.100.77;203.0.113.254", "not a plain IP address"),
    ] {
        refused(&flux, &pin(value), reason).await.unwrap();
    }

    // With no controller to publish a class's new range, no address can be shown to be outside it.
    let system = scenario.in_namespace(NAMESPACE);
    system.patch::<Deployment>("lodestone-controller", json!({"spec": {"replicas": 0}})).await;
    let controllers = "--selector=app.kubernetes.io/component=controller";
    system.kubectl(&["wait", "pods", controllers, "--for=delete", "--timeout=3m"]).await.unwrap();
    scenario.update(class(&second, &[OUTSIDE])).await;
    until_refused(&flux, &pin(OUTSIDE), "has not yet published").await;
    verdict(&flux, &annotation("example.com/owner", "web team")).await.unwrap();
}

#[tokio::test]
async fn audit_mode_lists_what_would_be_refused() {
    let scenario = Scenario::exclusive().await;
    let tenant = scenario.tenant("tenant").await;
    scenario.create(load_balancer("web")).await;
    scenario
        .create(
            load_balancer("old").annotated(PIN, OUTSIDE).spec(json!({"externalIPs": [OUTSIDE]})),
        )
        .await;

    scenario.helm_upgrade(&["admission.mode=audit"]).await;
    let notes = Host::Control
        .command("helm")
        .args(["get", "notes", "lodestone", "-n", NAMESPACE])
        .read()
        .unwrap();
    assert!(
        notes.contains(&format!("{}/old: {PIN}, spec.externalIPs", scenario.name())),
        "{notes}"
    );
    assert!(!notes.contains(&format!("{}/web", scenario.name())), "{notes}");

    until_admitted(&tenant, &pin(OUTSIDE)).await;
    let pin = format!("{PIN}={OUTSIDE}");
    let warned = tenant.kubectl(&["annotate", "service/web", &pin, "--warnings-as-errors"]).await;
    says(warned, &format!("remove the annotation {PIN}")).unwrap();
    assert_eq!(tenant.get::<Service>("web").await.metadata.annotations.unwrap()[PIN], OUTSIDE);
}

fn annotation(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

fn pin(value: &str) -> Value {
    annotation(PIN, value)
}

/// Returns each field that takes a literal address, with a patch that sets it.
fn ways_to_pin(address: &str) -> Vec<(&'static str, Value)> {
    let mut ways = Vec::from(ADDRESS_ANNOTATIONS.map(|key| (key, annotation(key, address))));
    ways.push(("spec.loadBalancerIP", json!({"spec": {"loadBalancerIP": address}})));
    ways.push(("spec.externalIPs", json!({"spec": {"externalIPs": [address]}})));
    ways
}

fn binding<K: Object>(name: &str, (kind, role): (&str, &str), subject: Value) -> Manifest<K> {
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": role});
    Manifest::new(name).with(json!({"roleRef": role, "subjects": [subject]}))
}

/// Tries this change to the Service `web` as a dry run.
async fn verdict(user: &Namespace, change: &Value) -> Result<()> {
    let dry_run = PatchParams::default().dry_run();
    user.api::<Service>().patch("web", &dry_run, &Patch::Merge(change)).await?;
    Ok(())
}

/// Checks that the policy refuses `change` with `reason`, and returns the message.
async fn refused(user: &Namespace, change: &Value, reason: &str) -> Result<String> {
    says(verdict(user, change).await, reason).map_err(|error| error.context(change.to_string()))
}

fn says<T>(outcome: Result<T>, reason: &str) -> Result<String> {
    let Err(refusal) = outcome else { bail!("it was admitted") };
    let refusal = refusal.to_string();
    ensure!(
        refusal.contains("ValidatingAdmissionPolicy") && refusal.contains(reason),
        "it said: {refusal}"
    );
    Ok(refusal)
}

/// Waits for a refusal, because a policy takes effect a moment after it is written.
async fn until_refused(user: &Namespace, change: &Value, reason: &str) {
    eventually("the policy refuses the change", async || refused(user, change, reason).await).await;
}

async fn until_admitted(user: &Namespace, change: &Value) {
    eventually("the policy admits the change", async || verdict(user, change).await).await;
}
