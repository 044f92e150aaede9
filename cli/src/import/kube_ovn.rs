//! kube-ovn's elastic addresses, and the rules that use them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use lodestone_api::{CLAIM_ANNOTATION, EgressMode, Sharing};
use serde_json::{Value, json};

use super::fields::Fields;
use super::plan::{ImportPlan, class_spec};
use super::source::{Objects, POD, SourceKind, items, name, namespace, text};

const GROUP: &str = "kubeovn.io";
pub const KINDS: [SourceKind; 9] = [
    (GROUP, "OvnEip"),
    (GROUP, "OvnFip"),
    (GROUP, "OvnSnatRule"),
    (GROUP, "OvnDnatRule"),
    (GROUP, "IptablesEIP"),
    (GROUP, "IP"),
    (GROUP, "Subnet"),
    (GROUP, "Vpc"),
    POD,
];
/// The default VPC, whose pods' traffic crosses their nodes. Any other VPC needs a gateway pod.
const DEFAULT_VPC: &str = "ovn-cluster";
const IDENTITY_LABEL: &str = "network.cozystack.io/identity";

/// What a kube-ovn rule gives an address to.
#[derive(PartialEq)]
enum User {
    OneToOnePod(Value),
    Pod(Value),
    Namespace(String),
    Vpc { name: String, namespace: String },
}

pub fn translate(objects: &Objects, plan: &mut ImportPlan) {
    let notes = plan.notes;
    let mut rules = BTreeMap::<_, Vec<_>>::new();
    for rule in
        ["OvnFip", "OvnSnatRule", "OvnDnatRule"].into_iter().flat_map(|kind| objects.of(kind))
    {
        rules.entry(text(&rule["spec"]["ovnEip"])).or_default().push(rule);
    }
    for eip in objects.of("OvnEip") {
        let rules = rules.remove(name(eip)).unwrap_or_default();
        if translate_eip(eip, &rules, objects, plan).is_none() {
            rules.iter().for_each(|rule| {
                notes.add(rule, "spec.ovnEip", "It stays with kube-ovn, as its OvnEip does.")
            });
        }
    }
    rules.values().flatten().for_each(|rule| {
        notes.add(rule, "spec.ovnEip", "That OvnEip was not read, so the rule is left out.")
    });
    objects.of("IptablesEIP").for_each(|eip| {
        notes.add(
            eip,
            "spec",
            "Only OvnEips are imported. Reserve its address, and give its gateway pod an \
             EgressIdentity.",
        )
    });
}

/// Imports an address with all of its rules, or not at all. Nodes drop the packets of an address
/// that Lodestone holds, so a rule left with kube-ovn would stop working.
fn translate_eip(
    eip: &Value,
    rules: &[&Value],
    objects: &Objects,
    plan: &mut ImportPlan,
) -> Option<()> {
    let notes = plan.notes;
    let mut fields = notes.spec(eip);
    fields.skip(&["macAddress", "v4Ip", "v6Ip"]);
    let address = |field| {
        [&eip["status"], &eip["spec"]]
            .into_iter()
            .find_map(|part| text(&part[field]).parse::<IpAddr>().ok())
    };
    let addresses: BTreeSet<_> = ["v4Ip", "v6Ip"].into_iter().filter_map(address).collect();
    let subnet = fields.text("externalSubnet").unwrap_or_else(|| "external".into());
    if matches!(fields.text("type").as_deref(), Some("lrp" | "lsp")) {
        fields.note("type", "It is the address of one of OVN's own ports, so it is left out.");
        return None;
    }
    if addresses.is_empty() {
        fields.note("v4Ip", "It has no address to keep.");
        return None;
    }
    let users = rules.iter().map(|rule| user(rule, objects, plan)).collect::<Vec<_>>();
    let mut users = users.into_iter().collect::<Option<Vec<_>>>()?;
    users.dedup();
    if users.len() > 1 {
        notes.add(
            eip,
            "its rules",
            "They are for different pods, and a claim has one pod or one identity, so it \
             is left out.",
        );
        return None;
    }
    let home = match users.first() {
        Some(User::OneToOnePod(pod) | User::Pod(pod)) => namespace(pod),
        Some(User::Namespace(namespace) | User::Vpc { namespace, .. }) => namespace,
        None => {
            notes.add(
                eip,
                "its rules",
                format!("It has none, so its claim is in namespace {}.", plan.namespace),
            );
            plan.namespace
        }
    };
    let (key, class) =
        ((home, name(eip)), plan.add_class(&format!("lodestone-{subnet}"), class_spec()));
    plan.reserve(eip, key, &class, &addresses, Sharing::Exclusive)?;
    notes.add(
        eip,
        "metadata",
        "Delete it and its rules once the claim is applied, and put its address in the \
         Subnet's excludeIps first.",
    );
    let labelled = || LabelSelector {
        match_labels: Some([(IDENTITY_LABEL.into(), key.1.into())].into()),
        match_expressions: None,
    };
    match users.first() {
        Some(User::OneToOnePod(pod)) => {
            plan.edit(pod).claims.push(key.1.into());
            notes.add(
                rules[0],
                "spec.ipName",
                format!(
                    "Put the annotation {CLAIM_ANNOTATION}={} on the pod's template too.",
                    key.1
                ),
            );
        }
        Some(User::Pod(pod)) => {
            plan.edit(pod).labels.insert(IDENTITY_LABEL.into(), key.1.into());
            plan.add_identity(key, labelled(), EgressMode::Pods);
            notes.add(
                rules[0],
                "spec.ipName",
                format!("Put the label {IDENTITY_LABEL}={} on the pod's template too.", key.1),
            );
        }
        Some(User::Namespace(_)) => {
            plan.add_identity(key, LabelSelector::default(), EgressMode::Pods)
        }
        Some(User::Vpc { name: vpc, .. }) => {
            plan.add_identity(key, labelled(), EgressMode::Gateway);
            let note = format!(
                "Run a gateway pod for VPC {vpc} in namespace {home}, labelled \
                 {IDENTITY_LABEL}={}, and route the VPC through it.",
                key.1
            );
            notes.add(rules[0], "spec.vpc", note);
        }
        None => {}
    }
    Some(())
}

fn user(rule: &Value, objects: &Objects, plan: &ImportPlan) -> Option<User> {
    let mut fields = plan.notes.spec(rule);
    fields.skip(&["ovnEip", "type"]);
    if rule["kind"] == "OvnDnatRule" {
        fields.give_up(
            "externalPort",
            "Put the port on a LoadBalancer Service, delete this rule, and import again.",
        );
        return None;
    }
    let subnet = fields.text("vpcSubnet").and_then(|name| objects.get("Subnet", "", &name));
    let vpcs = [
        fields.text("vpc").map(Value::from),
        Some(rule["status"]["vpc"].clone()),
        subnet.map(|subnet| subnet["spec"]["vpc"].clone()),
    ];
    let vpc = vpcs
        .iter()
        .flatten()
        .map(text)
        .find(|vpc| !vpc.is_empty())
        .unwrap_or(DEFAULT_VPC)
        .to_owned();
    if rule["kind"] == "OvnFip" {
        if vpc != DEFAULT_VPC {
            fields.note(
                "vpc",
                "Its pod is in a VPC of its own. Give the pod a link to the default \
                 network, or the address cannot reach it.",
            );
        }
        return pod(&mut fields, objects).map(User::OneToOnePod);
    }
    if rule["spec"]["ipName"].is_string() && vpc == DEFAULT_VPC {
        return pod(&mut fields, objects).map(User::Pod);
    }
    let owners = subnet
        .into_iter()
        .chain(objects.get("Vpc", "", &vpc))
        .map(|owner| &owner["spec"]["namespaces"]);
    let namespaces = owners
        .map(|list| Vec::from_iter(items(list).map(text)))
        .find(|list| !list.is_empty())
        .unwrap_or_default();
    match namespaces[..] {
        _ if vpc != DEFAULT_VPC => Some(User::Vpc {
            name: vpc,
            namespace: namespaces.first().unwrap_or(&plan.namespace).to_string(),
        }),
        [only] if subnet.is_some() => Some(User::Namespace(only.into())),
        _ => {
            fields.give_up(
                "vpcSubnet",
                "An identity is for the pods of one namespace, and this is not a Subnet \
                 that lists exactly one.",
            );
            None
        }
    }
}

/// Finds the pod that a rule names. kube-ovn names an IP object `pod.namespace`, with a suffix for
/// a second network.
fn pod(fields: &mut Fields, objects: &Objects) -> Option<Value> {
    let (ip_name, addresses) = (fields.text("ipName"), [fields.text("v4Ip"), fields.text("v6Ip")]);
    let is_a_pods = fields.text("ipType").as_deref() != Some("vip");
    let has_it = |ip: &&Value| {
        addresses.iter().flatten().any(|address| {
            [&ip["spec"]["v4IpAddress"], &ip["spec"]["v6IpAddress"]].contains(&&json!(address))
        })
    };
    let ip = ip_name
        .as_ref()
        .map_or_else(|| objects.of("IP").find(has_it), |name| objects.get("IP", "", name));
    let recorded = ip.map(|ip| (text(&ip["spec"]["podName"]), text(&ip["spec"]["namespace"])));
    let implied = ip_name
        .as_deref()
        .filter(|name| !name.ends_with(".ovn"))
        .and_then(|name| name.rsplit_once('.'));
    let Some((name, namespace)) = recorded.or(implied).filter(|_| is_a_pods) else {
        fields.give_up("ipName", "It names no pod that can be found.");
        return None;
    };
    // For a virtual machine, kube-ovn records the machine's name and not its launcher pod's.
    let launcher = || {
        objects
            .in_namespace("Pod", namespace)
            .find(|pod| pod["metadata"]["labels"]["vm.kubevirt.io/name"] == name)
    };
    let name =
        objects.get("Pod", namespace, name).or_else(launcher).map_or(name, super::source::name);
    Some(json!({"kind": "Pod", "metadata": {"namespace": namespace, "name": name}}))
}
