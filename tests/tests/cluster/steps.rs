//! Steps that the scenarios of claims, classes and the controller share.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ResourceQuota, Service};
use kube::api::{Patch, PatchParams};
use lodestone_api::address::object_name;
use lodestone_api::condition::{BOUND, SERVICE_ATTACHED};
use lodestone_api::{
    CLAIM_ANNOTATION, CLAIM_QUOTA, PublicIP, PublicIPClaim, PublicIPClass, PublicIPPhase,
};
pub use lodestone_tests::ingress;
use lodestone_tests::manifest::{HTTP, Manifest, claim, class, load_balancer, toolbox};
use lodestone_tests::{Host, Namespace, Object, Probe, Scenario, eventually};
use serde_json::{Value, json};
use xtask::lab::NAMESPACE;

/// A class of the scenario's own, in a /24 that no other has. The router has no route to it.
pub struct Pool {
    pub name: String,
    subnet: u8,
}

impl Pool {
    /// Creates a class with the host addresses 1 to `size`.
    pub async fn new(scenario: &Scenario, size: u8, spec: Value) -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(0);
        let subnet = NEXT.fetch_add(1, Ordering::Relaxed);
        let pool = Self { name: scenario.unique(&subnet.to_string()), subnet };
        scenario.create(class(&pool.name, &[&pool.range(1, size)]).spec(spec)).await;
        pool
    }

    pub fn address(&self, last: u8) -> IpAddr {
        Ipv4Addr::new(198, 18, self.subnet, last).into()
    }

    pub fn range(&self, first: u8, last: u8) -> String {
        format!("{}-{}", self.address(first), self.address(last))
    }

    /// An IPv6 /48 that no other pool has.
    pub fn prefix(&self) -> String {
        format!("2001:db8:f{:03x}::/48", self.subnet)
    }

    pub fn claim(&self, name: &str) -> Manifest<PublicIPClaim> {
        claim(name).class(&self.name)
    }

    pub fn public_ip(&self, last: u8) -> Manifest<PublicIP> {
        let address = self.address(last);
        Manifest::new(&object_name(address))
            .spec(json!({"className": self.name, "address": address}))
    }

    pub async fn edit(&self, admin: &Namespace, spec: Value) {
        admin.patch::<PublicIPClass>(&self.name, json!({"spec": spec})).await;
    }

    /// Claims one address, and waits for it.
    pub async fn bind(&self, user: &Namespace, name: &str) -> IpAddr {
        user.create(self.claim(name)).await;
        user.until_bound(name).await[0]
    }
}

/// A label selector for one namespace.
pub fn only(namespace: &Namespace) -> Value {
    json!({"matchLabels": {"kubernetes.io/metadata.name": namespace.name()}})
}

/// Waits until a condition of the claim has this reason, and returns its message.
pub async fn until_reason(user: &Namespace, claim: &str, kind: &str, reason: &str) -> String {
    let has_it =
        |claim: &PublicIPClaim| claim.condition(kind).is_some_and(|found| found.reason == reason);
    let claim = user.until(claim, &format!("has {kind} with reason {reason}"), has_it).await;
    claim.condition(kind).unwrap().message.clone()
}

/// Waits until the claim says why it is not bound, in its condition and in an Event.
pub async fn until_refused(user: &Namespace, claim: &str, reason: &str) -> String {
    let message = until_reason(user, claim, BOUND, reason).await;
    user.until_event(claim, reason).await;
    message
}

pub async fn until_phase(admin: &Namespace, address: IpAddr, phase: PublicIPPhase) -> PublicIP {
    let is_in =
        |found: &PublicIP| found.status.as_ref().is_some_and(|status| status.phase == phase);
    admin.until(&object_name(address), &format!("is {phase:?}"), is_in).await
}

pub async fn clear_claim_ref(admin: &Namespace, address: IpAddr) {
    admin.patch::<PublicIP>(&object_name(address), json!({"spec": {"claimRef": null}})).await;
}

/// Deletes an object in spite of its finalizers.
pub async fn force_delete<K: Object>(user: &Namespace, name: &str) {
    user.start_deleting::<K>(name).await;
    user.patch::<K>(name, json!({"metadata": {"finalizers": null}})).await;
}

/// Sets the namespace's quota of claims, and waits until it is enforced.
pub async fn set_quota(admin: &Namespace, claims: u32) {
    let hard = json!({"hard": {CLAIM_QUOTA: claims.to_string()}});
    // Kubernetes discovers a new CRD within 30 s, but recounts a quota only every 5 minutes, so the
    // quota is recreated until its count is right.
    eventually("the quota counts claims", async || {
        admin.create(Manifest::<ResourceQuota>::new("claims").spec(hard.clone())).await;
        let is_seen = |quota: &ResourceQuota| quota.status.iter().any(|s| s.hard.is_some());
        let used = admin.until("claims", "has been seen", is_seen).await.status.unwrap().used;
        let count = admin.api::<PublicIPClaim>().list(&Default::default()).await?.items.len();
        if used.unwrap_or_default().get(CLAIM_QUOTA).is_some_and(|used| used.0 == count.to_string())
        {
            return Ok(());
        }
        admin.delete::<ResourceQuota>("claims").await;
        bail!("Kubernetes does not know the kind, or each claim, yet")
    })
    .await;
}

/// Starts a toolbox pod, and a Service of the same name that names `claim`. Returns the pod's name.
pub async fn deploy(user: &Namespace, name: &str, claim: &str) -> String {
    user.create(toolbox(name)).await;
    user.create(load_balancer(name).claiming(claim)).await;
    user.until_running(name).await.remove(0).name
}

pub async fn annotate(user: &Namespace, service: &str, claim: Option<&str>) {
    let patch = json!({"metadata": {"annotations": {CLAIM_ANNOTATION: claim}}});
    user.patch::<Service>(service, patch).await;
}

pub async fn until_ingress(user: &Namespace, service: &str, addresses: &[IpAddr]) -> Service {
    let what = format!("shows {addresses:?}");
    user.until(service, &what, |service| ingress(service) == addresses).await
}

/// Writes a Service's status as another load balancer would.
pub async fn write_ingress(admin: &Namespace, service: &str, addresses: &[IpAddr]) {
    let entries: Vec<_> = addresses.iter().map(|address| json!({"ip": address})).collect();
    let patch = Patch::Merge(json!({"status": {"loadBalancer": {"ingress": entries}}}));
    admin.api::<Service>().patch_status(service, &PatchParams::default(), &patch).await.unwrap();
}

/// Waits until the Service says why it has no address, in its condition and in an Event.
pub async fn until_unattached(user: &Namespace, service: &str, reason: &str) -> String {
    let says = |found: &Service| {
        let mut conditions =
            found.status.iter().flat_map(|status| status.conditions.iter().flatten());
        conditions.any(|c| c.type_ == SERVICE_ATTACHED && c.status == "False" && c.reason == reason)
    };
    assert!(ingress(&user.until(service, &format!("says {reason}"), says).await).is_empty());
    user.until_event(service, reason).await
}

pub async fn until_served(address: IpAddr, pod: &str) {
    eventually(&format!("{address} reaches {pod}"), async || {
        let page = Probe::from(Host::Client).impatient().page(address, HTTP).await?;
        ensure!(page.pod == pod, "it reaches {}", page.pod);
        Ok(())
    })
    .await;
}

/// The leading controller's pod, and its epoch.
pub async fn leader(admin: &Namespace) -> Result<(String, u64)> {
    let lease: Lease = admin.in_namespace(NAMESPACE).api().get("lodestone-controller").await?;
    let holder = lease.spec.and_then(|spec| spec.holder_identity).context("no controller leads")?;
    Ok((holder, lease.metadata.annotations.unwrap()["network.cozystack.io/epoch"].parse()?))
}
