//! A fake of MetalLB's controller and speaker, for the IPv4 Services of one namespace. It has the
//! behaviour that makes a switch hard: it serves every Service with no class, takes away an address
//! that is in no pool, and neither serves nor cleans up after a Service that has a class.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Service;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch};
use kube::{Api, ResourceExt};
use lodestone_api::address::parse_networks;
use serde_json::json;
use tempfile::TempDir;
use xtask::lab::{Fabric, Subnet, bird};
use xtask::process::Run;

use crate::{Daemon, Family, Host, Namespace, Netns, ingress};

const NODE: Host = Host::Node(3);
/// A second address for the speaker, because the agent's BGP session uses the node's first.
const SPEAKER_ADDRESS: &str = "10.1.3.213";

pub struct FakeMetalLb {
    namespace: Namespace,
    announced: RefCell<BTreeMap<String, IpAddr>>,
    ever_given: RefCell<BTreeSet<IpAddr>>,
    speaker: Option<(TempDir, Daemon)>,
}

impl FakeMetalLb {
    /// Starts a fake that reads its pools from `namespace`. It announces with BGP in the `bgp`
    /// fabric, and otherwise with ARP.
    pub fn new(namespace: &Namespace, fabric: Fabric) -> Result<Self> {
        let mut speaker = None;
        if fabric == Fabric::Bgp {
            NODE.ip(&format!("address add {SPEAKER_ADDRESS}/24 dev eth0"))?;
            bird::add_neighbour("fake_metallb", SPEAKER_ADDRESS.parse()?)?;
            let dir = tempfile::tempdir()?;
            fs::write(dir.path().join("conf"), configuration([]))?;
            let mut bird = Netns::from(NODE).command("bird");
            let daemon = Daemon::start(
                bird.current_dir(&dir).args(["-f", "-c", "conf", "-s", "ctl"]),
                dir.path().join("log"),
            )?;
            speaker = Some((dir, daemon));
        }
        Ok(Self {
            namespace: namespace.clone(),
            announced: RefCell::default(),
            ever_given: RefCell::default(),
            speaker,
        })
    }

    pub fn announces(&self, address: IpAddr) -> bool {
        self.announced.borrow().values().any(|one| *one == address)
    }

    pub fn ever_given(&self) -> Vec<IpAddr> {
        self.ever_given.borrow().iter().copied().collect()
    }

    /// Reconciles Services for as long as `story` runs.
    pub async fn run_during<T>(&self, story: impl Future<Output = T>) -> T {
        let serve = async {
            loop {
                // A write that fails on a conflict is retried in the next round.
                self.reconcile().await.ok();
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! { never = serve => never, end = story => end }
    }

    async fn reconcile(&self) -> Result<()> {
        let kind =
            ApiResource::from_gvk(&GroupVersionKind::gvk("metallb.io", "v1beta1", "IPAddressPool"));
        let pools = Api::<DynamicObject>::namespaced_with(
            self.namespace.client(),
            self.namespace.name(),
            &kind,
        );
        let (mut pooled, mut automatic) = (Vec::new(), Vec::new());
        for pool in pools.list(&Default::default()).await? {
            let entries = pool.data["spec"]["addresses"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|entry| entry.as_str());
            let networks: Vec<_> = entries.flat_map(parse_networks).flatten().collect();
            automatic.extend(
                networks
                    .iter()
                    .filter(|_| pool.data["spec"]["autoAssign"] != false)
                    .flat_map(|net| net.hosts()),
            );
            pooled.extend(networks);
        }
        let api = self.namespace.api::<Service>();
        for service in api.list(&Default::default()).await? {
            let spec = service.spec.clone().unwrap_or_default();
            if spec.load_balancer_class.is_some() {
                continue;
            }
            let is_pooled = |ip: &IpAddr| pooled.iter().any(|net| net.contains(ip));
            let pin = service
                .annotations()
                .get("metallb.io/loadBalancerIPs")
                .map(|pin| pin.parse())
                .transpose()?;
            let spare = automatic.iter().copied().find(|ip| !self.announces(*ip));
            let address =
                pin.or(ingress(&service).into_iter().find(is_pooled)).or(spare).filter(is_pooled);
            let address = address.filter(|_| spec.type_.as_deref() == Some("LoadBalancer"));
            let entries = json!(address.map(|ip| [json!({"ip": ip, "ipMode": "VIP"})]));
            if json!(service.status)["loadBalancer"]["ingress"] != entries {
                let metadata = json!({"resourceVersion": service.resource_version()});
                let patch =
                    json!({"metadata": metadata, "status": {"loadBalancer": {"ingress": entries}}});
                api.patch_status(&service.name_any(), &Default::default(), &Patch::Merge(patch))
                    .await?;
            }
            self.announce(service.name_any(), address)?;
        }
        Ok(())
    }

    fn announce(&self, service: String, address: Option<IpAddr>) -> Result<()> {
        let mut announced = self.announced.borrow_mut();
        let old = announced.get(&service).copied();
        if old == address {
            return Ok(());
        }
        let mut new = announced.clone();
        new.remove(&service);
        new.extend(address.map(|ip| (service, ip)));
        if let Some((dir, _)) = &self.speaker {
            fs::write(dir.path().join("conf"), configuration(new.values().copied()))?;
            Netns::from(NODE)
                .command("birdc")
                .current_dir(dir)
                .args(["-s", "ctl", "configure"])
                .read()?;
        } else {
            // The kernel answers ARP for a local route.
            let changes = [("delete", old), ("add", address)]
                .map(|(verb, ip)| Some(format!("route {verb} local {} dev lo\n", ip?)));
            NODE.ip(&changes.into_iter().flatten().collect::<String>())?;
        }
        self.ever_given.borrow_mut().extend(address);
        *announced = new;
        Ok(())
    }
}

impl Drop for FakeMetalLb {
    fn drop(&mut self) {
        let services: Vec<_> = self.announced.borrow().keys().cloned().collect();
        services.into_iter().for_each(|service| _ = self.announce(service, None));
        if self.speaker.is_some() {
            NODE.ip(&format!("address delete {SPEAKER_ADDRESS}/24 dev eth0")).ok();
        }
    }
}

fn configuration(addresses: impl IntoIterator<Item = IpAddr>) -> String {
    let routes: String =
        addresses.into_iter().map(|ip| format!("route {ip}/32 blackhole; ")).collect();
    let (router, own_asn, router_asn) =
        (Subnet::Rack(3).address(Host::Router, Family::V4), bird::NODE_ASN, bird::ROUTER_ASN);
    format!(
        "router id {SPEAKER_ADDRESS};
protocol device {{}}
protocol static {{ ipv4; {routes} }}
protocol bgp {{
    local {SPEAKER_ADDRESS} as {own_asn};
    neighbor {router} as {router_asn};
    connect delay time 1;
    ipv4 {{ import none; export all; }};
}}
"
    )
}
