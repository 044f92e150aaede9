//! `list`: what is held, by whom and since when, and how full each class is.

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ListParams;
use lodestone_api::condition::{BOUND, READY, is_true};
use lodestone_api::{PublicIP, PublicIPClaim, PublicIPClass, PublicIPPhase, Reason};
use serde::Serialize;

use crate::cluster::{Cluster, if_allowed, list, list_cached};
use crate::output::{Output, age, join, table};
use crate::workload;

#[derive(clap::Args)]
pub struct List {
    /// In every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Inventory {
    items: Vec<AddressRow>,
    /// The usage of each class. It is empty for a user who may not read classes.
    classes: Vec<ClassUsage>,
}

#[derive(Serialize, Default)]
#[serde(rename_all = "camelCase")]
struct AddressRow {
    namespace: String,
    claim: String,
    addresses: Vec<String>,
    class: String,
    /// `Ready`, `Held`, a phase of the PublicIP, or why the claim is not Ready.
    status: String,
    attached_to: Vec<String>,
    since: Option<Timestamp>,
    nodes: Vec<String>,
    message: String,
}

#[derive(Serialize)]
struct ClassUsage {
    class: String,
    provisioner: String,
    family: &'static str,
    #[serde(flatten)]
    usage: lodestone_api::Usage,
}

impl List {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let claims = async {
            match self.all_namespaces {
                true => list_cached(&cluster.all(), ListParams::default()).await,
                // This read bypasses the cache, because a script must see what it has just done.
                false => list(&cluster.api()).await,
            }
        };
        let (addresses, classes) = (cluster.all(), cluster.all());
        let unbound = ListParams::default().fields("status.phase!=Bound");
        let (claims, addresses, classes) =
            tokio::join!(claims, list_cached(&addresses, unbound), list(&classes));
        let unclaimed = if_allowed(addresses)?.into_iter().flatten().filter_map(unclaimed);
        let unclaimed =
            unclaimed.filter(|one| self.all_namespaces || one.namespace == cluster.namespace);
        let inventory = Inventory {
            items: claims?.iter().map(claimed).chain(unclaimed).collect(),
            classes: if_allowed(classes)?.iter().flatten().flat_map(class_usage).collect(),
        };
        if inventory.items.is_empty() && self.output.is_for_people() {
            let scope = if self.all_namespaces {
                "the cluster".into()
            } else {
                format!("namespace {}", cluster.namespace)
            };
            eprintln!("No addresses are held in {scope}.");
        }
        self.output.print(&inventory, || self.tables(&inventory))
    }

    fn tables(&self, Inventory { items, classes }: &Inventory) -> String {
        let header = [
            "NAMESPACE",
            "CLAIM",
            "ADDRESS",
            "CLASS",
            "STATUS",
            "ATTACHED TO",
            "SINCE",
            "NODES",
            "MESSAGE",
        ];
        let columns = usize::from(!self.all_namespaces)..if self.output.is_wide() { 9 } else { 7 };
        let address_rows = items.iter().map(|one| {
            let AddressRow {
                namespace,
                claim,
                addresses,
                class,
                status,
                attached_to,
                since,
                nodes,
                message,
            } = one;
            let since = since.map(age).unwrap_or_default();
            let row = [
                namespace,
                claim,
                &join(addresses),
                class,
                status,
                &join(attached_to),
                &since,
                &join(nodes),
                message,
            ];
            row[columns.clone()].iter().map(|cell| cell.to_string()).collect()
        });
        let usage_rows = classes.iter().map(|ClassUsage { class, provisioner, family, usage }| {
            let [free, total] =
                [&usage.free, &usage.total].map(|count| count.parse().unwrap_or(0.0));
            let full =
                format!("{:.0}%", if total > 0.0 { 100.0 * (1.0 - free / total) } else { 0.0_f64 });
            let [bound, released, reserved] =
                [usage.bound, usage.released, usage.reserved].map(|count| count.to_string());
            vec![
                class.clone(),
                family.to_string(),
                bound,
                released,
                reserved,
                usage.free.clone(),
                full,
                provisioner.clone(),
            ]
        });
        let usage_header =
            ["CLASS", "FAMILY", "BOUND", "RELEASED", "RESERVED", "FREE", "FULL", "PROVISIONER"];
        let tables = [
            (!items.is_empty()).then(|| table(&header[columns.clone()], address_rows)),
            (!classes.is_empty()).then(|| {
                table(&usage_header[..7 + usize::from(self.output.is_wide())], usage_rows)
            }),
        ];
        tables.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
    }
}

fn claimed(claim: &PublicIPClaim) -> AddressRow {
    let ready = claim.condition(READY);
    let status = ready.map_or("Pending", |ready| match Reason::of(ready) {
        _ if is_true(ready) => "Ready",
        Some(Reason::Unattached) => "Held",
        _ => &ready.reason,
    });
    AddressRow {
        namespace: claim.namespace().unwrap_or_default(),
        claim: claim.name_any(),
        addresses: claim.addresses().iter().map(ToString::to_string).collect(),
        class: claim.spec.class_name.clone().unwrap_or_default(),
        status: status.into(),
        attached_to: workload::attached(claim).iter().map(ToString::to_string).collect(),
        since: claim.condition(BOUND).map(|bound| bound.last_transition_time.0),
        nodes: claim.status.iter().flat_map(|status| status.nodes.clone()).collect(),
        message: ready.map(|ready| ready.message.clone()).unwrap_or_default(),
    }
}

fn unclaimed(public_ip: PublicIP) -> Option<AddressRow> {
    let (phase, status) =
        (public_ip.phase(), public_ip.status.filter(|status| status.binding.is_none())?);
    let is_reserved = phase == PublicIPPhase::Available && public_ip.spec.claim_ref.is_some();
    let owner = public_ip.spec.claim_ref.unwrap_or_default();
    Some(AddressRow {
        namespace: owner.namespace,
        claim: owner.name,
        addresses: vec![public_ip.spec.address],
        class: public_ip.spec.class_name,
        status: if is_reserved { "Reserved".into() } else { format!("{phase:?}") },
        since: owner.released_at.or(public_ip.metadata.creation_timestamp).map(|time| time.0),
        message: status.message.unwrap_or_default(),
        ..AddressRow::default()
    })
}

fn class_usage(class: &PublicIPClass) -> impl Iterator<Item = ClassUsage> {
    class.usage().map(|(family, usage)| ClassUsage {
        class: class.name_any(),
        provisioner: class.spec.provisioner.clone(),
        family,
        usage: usage.clone(),
    })
}
