//! The objects that an import creates and edits.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use lodestone_api::address::object_name;
use lodestone_api::{
    CLAIM_ANNOTATION, ClaimRef, EgressIdentity, EgressIdentitySpec, EgressMode, PublicIP,
    PublicIPClaim, PublicIPClaimSpec, PublicIPClass, PublicIPClassSpec, PublicIPPeer,
    PublicIPPeerSpec, PublicIPSpec, Sharing,
};
use serde_json::{Value, json};

use super::fields::Notes;
use super::source::{name, namespace, text};
use crate::claims::family_of;

/// The label with a peer's name, by which a class can select it.
pub const PEER_LABEL: &str = "network.cozystack.io/peer";
/// The label of the nodes whose agents may open BGP sessions while the old speaker runs.
const SPEAKER_LABEL: &str = "network.cozystack.io/speaks-bgp";

pub struct ImportPlan<'a> {
    pub notes: &'a Notes,
    /// The namespace for claims whose source has none.
    pub namespace: &'a str,
    pub is_direct: bool,
    pub classes: BTreeMap<String, PublicIPClass>,
    pub peers: Vec<PublicIPPeer>,
    pub public_ips: BTreeMap<IpAddr, PublicIP>,
    /// Claims and identities are keyed by namespace and name, and edits by kind as well.
    pub claims: BTreeMap<(String, String), PublicIPClaim>,
    pub identities: BTreeMap<(String, String), EgressIdentity>,
    pub edits: BTreeMap<(String, String, String), Edit>,
}

/// The claims and labels to add to a Service or a pod.
pub struct Edit {
    pub object: Value,
    pub claims: Vec<String>,
    pub labels: BTreeMap<String, String>,
    /// Whether the edit must precede the classes. Cilium would take a Service's address away if the
    /// class came before the Service's label.
    pub comes_first: bool,
}

impl Edit {
    /// Returns the edit as a merge patch.
    pub fn patch(&self) -> Value {
        let mut metadata = json!({});
        if !self.claims.is_empty() {
            metadata["annotations"] = json!({CLAIM_ANNOTATION: self.claims.join(",")});
        }
        if !self.labels.is_empty() {
            metadata["labels"] = json!(self.labels);
        }
        json!({"metadata": metadata})
    }

    /// Returns the edited object. A Service is written in full, because `kubectl apply` would
    /// remove what is left out. A pod's spec is omitted, because it may hold secrets.
    fn manifest(&self) -> Value {
        let (object, patch) = (&self.object, self.patch());
        let mut manifest = json!({
            "apiVersion": "v1",
            "kind": object["kind"],
            "metadata": {"namespace": namespace(object), "name": name(object)},
        });
        let is_service = object["kind"] == "Service";
        for field in ["annotations", "labels"] {
            let old =
                object["metadata"][field].as_object().into_iter().flatten().filter(|_| is_service);
            let entries = old.chain(patch["metadata"][field].as_object().into_iter().flatten());
            for (key, value) in
                entries.filter(|(key, _)| !key.starts_with("kubectl.kubernetes.io/"))
            {
                manifest["metadata"][field][key] = value.clone();
            }
        }
        if is_service {
            manifest["spec"] = object["spec"].clone();
        }
        manifest
    }
}

impl<'a> ImportPlan<'a> {
    pub fn new(notes: &'a Notes, namespace: &'a str, is_direct: bool) -> Self {
        Self {
            notes,
            namespace,
            is_direct,
            classes: BTreeMap::new(),
            peers: Vec::new(),
            public_ips: BTreeMap::new(),
            claims: BTreeMap::new(),
            identities: BTreeMap::new(),
            edits: BTreeMap::new(),
        }
    }

    pub fn add_class(&mut self, name: &str, spec: PublicIPClassSpec) -> String {
        self.classes.insert(name.into(), PublicIPClass::new(name, spec));
        name.into()
    }

    pub fn add_peer(&mut self, source: &Value, name: &str, mut spec: PublicIPPeerSpec) {
        if !self.is_direct {
            let labels =
                spec.node_selector.get_or_insert_default().match_labels.get_or_insert_default();
            labels.insert(SPEAKER_LABEL.into(), "true".into());
            let note = format!(
                "A router takes one session from an address. Give PublicIPPeer {name} a sourceAddress or \
                 nodes that the old speaker does not use, and then label its nodes {SPEAKER_LABEL}=true."
            );
            self.notes.add(source, "spec", note);
        }
        let mut peer = PublicIPPeer::new(name, spec);
        peer.metadata.labels = Some([(PEER_LABEL.into(), name.into())].into());
        self.peers.push(peer);
    }

    /// Reserves `addresses` for a new claim, unless one of them or the claim's name is already
    /// taken.
    pub fn reserve(
        &mut self,
        source: &Value,
        key: (&str, &str),
        class: &str,
        addresses: &BTreeSet<IpAddr>,
        sharing: Sharing,
    ) -> Option<&mut PublicIPClaim> {
        let (namespace, name) = (key.0.to_owned(), key.1.to_owned());
        if addresses.iter().any(|ip| self.public_ips.contains_key(ip))
            || self.claims.contains_key(&(namespace.clone(), name.clone()))
        {
            self.notes.add(
                source,
                "status",
                format!("Another object has its address, or claim {name}, so it is left out."),
            );
            return None;
        }
        for ip in addresses {
            let claim_ref = Some(ClaimRef {
                namespace: namespace.clone(),
                name: name.clone(),
                ..Default::default()
            });
            let spec = PublicIPSpec {
                class_name: class.into(),
                address: ip.to_string(),
                claim_ref,
                ..Default::default()
            };
            self.public_ips.insert(*ip, PublicIP::new(&object_name(*ip), spec));
        }
        // The claim has no className, so that its manifest stays valid after a switch.
        let spec = PublicIPClaimSpec {
            family: family_of(&Vec::from_iter(addresses.iter().copied()))?,
            public_ip_names: addresses.iter().copied().map(object_name).collect(),
            sharing,
            ..Default::default()
        };
        let mut claim = PublicIPClaim::new(&name, spec);
        claim.metadata.namespace = Some(namespace.clone());
        Some(self.claims.entry((namespace, name)).or_insert(claim))
    }

    pub fn add_identity(
        &mut self,
        (namespace, claim): (&str, &str),
        pod_selector: LabelSelector,
        mode: EgressMode,
    ) {
        let spec = EgressIdentitySpec {
            claim_name: claim.into(),
            pod_selector,
            mode,
            ..Default::default()
        };
        let mut identity = EgressIdentity::new(claim, spec);
        identity.metadata.namespace = Some(namespace.into());
        self.identities.insert((namespace.into(), claim.into()), identity);
    }

    pub fn edit(&mut self, object: &Value) -> &mut Edit {
        let key = (text(&object["kind"]).into(), namespace(object).into(), name(object).into());
        let new = || Edit {
            object: object.clone(),
            claims: Vec::new(),
            labels: BTreeMap::new(),
            comes_first: false,
        };
        self.edits.entry(key).or_insert_with(new)
    }

    /// Returns all the manifests, in the order in which they must be applied.
    pub fn manifests(&self) -> Vec<Value> {
        let edits = |first| {
            self.edits.values().filter(move |edit| edit.comes_first == first).map(Edit::manifest)
        };
        edits(true)
            .chain(self.classes.values().map(|one| json!(one)))
            .chain(self.peers.iter().map(|one| json!(one)))
            .chain(self.public_ips.values().map(|one| json!(one)))
            .chain(self.claims.values().map(|one| json!(one)))
            .chain(self.identities.values().map(|one| json!(one)))
            .chain(edits(false))
            .collect()
    }
}

pub fn class_spec() -> PublicIPClassSpec {
    serde_json::from_value(json!({})).expect("every field has a default")
}

pub fn peer_spec(local_asn: u32, peer_asn: u32) -> PublicIPPeerSpec {
    serde_json::from_value(json!({"localASN": local_asn, "peerASN": peer_asn}))
        .expect("the other fields have defaults")
}
