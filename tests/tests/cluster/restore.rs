//! The inventory survives a restore from backup, by the steps in the docs.

use std::collections::BTreeMap;
use std::fs;

use kube::ResourceExt;
use lodestone_api::PublicIPPhase::{Bound, Released};
use lodestone_api::address::object_name;
use lodestone_api::{PublicIPClaim, PublicIPClass};
use lodestone_tests::manifest::{claim, class, load_balancer, toolbox};
use lodestone_tests::{Namespace, Scenario};
use serde_json::json;
use xtask::lab::state_dir;

use crate::steps::*;

/// Saves the output of `kubectl get -o yaml`, and returns the flag that names the file.
async fn back_up(admin: &Namespace, label: &str, what: &[&str]) -> String {
    let file = state_dir().join(format!("{}-{label}.yaml", admin.name()));
    let saved = admin.kubectl(&[&["get", "--output=yaml"], what].concat()).await.unwrap();
    fs::write(&file, saved).unwrap();
    format!("--filename={}", file.display())
}

#[tokio::test]
async fn a_backup_restored_in_any_order_gives_every_tenant_the_same_addresses() {
    let scenario = Scenario::exclusive().await;
    let name = scenario.unique("restored");
    let auto_claim = json!({"autoClaim": {"namespaceSelector": only(&scenario)}});
    scenario
        .create(class(&name, &["203.0.113.48/29", "2001:db8:113::48:0/125"]).spec(auto_claim))
        .await;
    scenario.create(toolbox("web")).await;
    let mut held = BTreeMap::new();
    for claim_name in ["gone", "web", "unattached"] {
        scenario.create(claim(claim_name).class(&name).dual()).await;
        held.insert(claim_name, scenario.until_bound(claim_name).await);
        // Later addresses get the Delete policy, so they would be lost if a restore made their
        // claims look deleted.
        let deleting = json!({"spec": {"reclaimPolicy": "Delete"}});
        scenario.patch::<PublicIPClass>(&name, deleting).await;
    }
    scenario.create(load_balancer("web").claiming("web")).await;
    scenario.create(load_balancer("bare")).await;
    held.insert("auto-bare", scenario.until_bound("auto-bare").await);
    scenario.delete::<PublicIPClaim>("gone").await;
    let names: Vec<_> = held.values().flatten().copied().map(object_name).collect();
    let released = held.remove("gone").unwrap();

    let public_ips = [vec!["publicips"], names.iter().map(String::as_str).collect()].concat();
    let backup = [
        back_up(&scenario, "claims", &["publicipclaims"]).await,
        back_up(&scenario, "services", &["services"]).await,
        back_up(&scenario, "class", &["publicipclass", &name]).await,
        back_up(&scenario, "addresses", &public_ips).await,
    ];
    let old_uid = scenario.get::<PublicIPClaim>("web").await.uid();
    let pod = scenario.until_running("web").await.remove(0).name;

    for order in [[0, 1, 2, 3], [3, 2, 1, 0]] {
        // Nothing of the inventory is left, as in a new cluster.
        scenario.kubectl(&["delete", "services,publicipclaims", "--all"]).await.unwrap();
        scenario
            .kubectl(&[&["delete", "--ignore-not-found"], &*public_ips].concat())
            .await
            .unwrap();
        scenario.delete::<PublicIPClass>(&name).await;
        scenario.helm_upgrade(&["pauseAllocation=true"]).await;
        scenario.create(claim("newcomer").class(&name)).await;

        for part in order {
            scenario.kubectl(&["create", &backup[part]]).await.unwrap();
            match part {
                0 if order[0] == 0 => {
                    _ = until_refused(&scenario, "web", "WaitingForPublicIP").await
                }
                2 => _ = until_refused(&scenario, "newcomer", "Paused").await,
                3 if order[0] == 3 => _ = until_phase(&scenario, held["web"][0], Released).await,
                _ => {}
            }
        }
        assert_eq!(scenario.until_bound("web").await, held["web"]);
        scenario.helm_upgrade(&[]).await;

        assert_ne!(scenario.get::<PublicIPClaim>("web").await.uid(), old_uid);
        for (claim, addresses) in &held {
            assert_eq!(&scenario.until_bound(claim).await, addresses, "{claim}");
            until_phase(&scenario, addresses[0], Bound).await;
        }
        until_ingress(&scenario, "bare", &held["auto-bare"]).await;
        until_served(held["web"][0], &pod).await;
        for address in &released {
            until_phase(&scenario, *address, Released).await;
        }
        let fresh = object_name(scenario.until_bound("newcomer").await[0]);
        assert!(!names.contains(&fresh));
    }
}
