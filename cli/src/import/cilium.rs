//! Cilium's pools, L2 announcement policies and BGP control plane.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use lodestone_api::{Bgp, CLASS_LABEL, Community, L2, PublicIPPeerSpec};
use serde_json::Value;

use super::balancer::{Balancer, SourcePool};
use super::fields::{Fields, Notes};
use super::plan::{ImportPlan, peer_spec};
use super::selectors;
use super::source::{Objects, SERVICE, SourceKind, name};

const GROUP: &str = "cilium.io";
const NOT_READ: [(&str, &str); 3] = [
    ("CiliumBGPPeeringPolicy", "This is Cilium's old form. Write its neighbours as PublicIPPeers."),
    ("CiliumBGPNodeConfigOverride", "Give that node a PublicIPPeer of its own."),
    (
        "CiliumEgressGatewayPolicy",
        "Its address is a node's. Give its pods a claim and an EgressIdentity.",
    ),
];
pub const KINDS: [SourceKind; 9] = [
    (GROUP, "CiliumLoadBalancerIPPool"),
    (GROUP, "CiliumL2AnnouncementPolicy"),
    (GROUP, "CiliumBGPClusterConfig"),
    (GROUP, "CiliumBGPPeerConfig"),
    (GROUP, "CiliumBGPAdvertisement"),
    (GROUP, NOT_READ[0].0),
    (GROUP, NOT_READ[1].0),
    (GROUP, NOT_READ[2].0),
    SERVICE,
];
const CILIUM: Balancer = Balancer {
    name: "cilium",
    pins: &["lbipam.cilium.io/ips", "io.cilium/lb-ipam-ips"],
    sharing_keys: &["lbipam.cilium.io/sharing-key", "io.cilium/lb-ipam-sharing-key"],
    obsolete: &[
        "lbipam.cilium.io/sharing-cross-namespace",
        "io.cilium/lb-ipam-sharing-cross-namespace",
    ],
    selects_by_label: true,
};
const FOR_EVERY_SERVICE: &str = "A class announces all its addresses alike.";

pub fn translate(objects: &Objects, plan: &mut ImportPlan) {
    let notes = plan.notes;
    let mut pools: Vec<_> =
        objects.of("CiliumLoadBalancerIPPool").filter_map(|object| pool(object, notes)).collect();
    for object in objects.of("CiliumL2AnnouncementPolicy") {
        add_l2(notes.spec(object), &mut pools);
    }
    let mut bgp = None;
    for object in objects.of("CiliumBGPAdvertisement") {
        notes
            .spec(object)
            .each("advertisements")
            .into_iter()
            .for_each(|fields| add_route(fields, &mut bgp));
    }
    for pool in pools.iter_mut().filter(|_| bgp.is_some()) {
        pool.spec.parameters.bgp.clone_from(&bgp);
        pool.add_nodes(Vec::new());
    }
    objects.of("CiliumBGPClusterConfig").for_each(|object| add_peers(object, objects, plan));
    for (kind, note) in NOT_READ {
        objects.of(kind).for_each(|object| notes.add(object, "spec", note));
    }
    CILIUM.translate(objects, pools, plan);
}

fn pool<'a>(object: &'a Value, notes: &Notes) -> Option<SourcePool<'a>> {
    let mut pool = SourcePool::new(object)?;
    let mut fields = notes.spec(object);
    // An unquoted No is a boolean to YAML.
    let skips_ends = fields
        .take::<Value>("allowFirstLastIPs")
        .is_some_and(|allow| allow == "No" || allow == false);
    for mut block in fields.each("blocks").into_iter().chain(fields.each("cidrs")) {
        let (cidr, start, stop) = (block.text("cidr"), block.text("start"), block.text("stop"));
        let range = start.map(|start| format!("{start}-{}", stop.unwrap_or_else(|| start.clone())));
        if let Err(error) = pool.add_range(cidr.as_deref().or(range.as_deref()).unwrap_or_default())
        {
            fields.give_up("blocks", format!("The pool is left out: {error}."));
            return None;
        }
        let network = cidr.and_then(|cidr| cidr.replace(' ', "").parse::<ipnet::IpNet>().ok());
        if let Some(network) =
            network.filter(|net| skips_ends && net.max_prefix_len() - net.prefix_len() > 1)
        {
            pool.spec
                .parameters
                .exclude
                .extend([network.network(), network.broadcast()].map(|ip| ip.to_string()));
        }
    }
    pool.spec.paused = fields.take("disabled").unwrap_or(false);

    let all = selectors::requirements(&fields.take("serviceSelector").unwrap_or_default());
    if all.iter().all(|requirement| requirement.key != CLASS_LABEL) {
        let (mut namespaces, others): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|one| one.key == "io.kubernetes.service.namespace");
        namespaces
            .iter_mut()
            .for_each(|requirement| requirement.key = selectors::NAMESPACE_NAME.into());
        pool.spec.namespace_selector = (!namespaces.is_empty())
            .then_some(LabelSelector { match_expressions: Some(namespaces), match_labels: None });
        let lost =
            if others.is_empty() { "" } else { " A class selects namespaces, and not Services." };
        fields.note(
            "serviceSelector",
            format!(
                "A new Service now needs a claim. To make those automatic, set autoClaim on \
                 the class that has the ranges.{lost}"
            ),
        );
    }
    Some(pool)
}

fn add_l2(mut fields: Fields, pools: &mut [SourcePool]) {
    if !fields.take("loadBalancerIPs").unwrap_or(false) {
        return fields.give_up(
            "loadBalancerIPs",
            "It announces no load balancer's address, so it is left out.",
        );
    }
    note_selector(&mut fields, "serviceSelector");
    let patterns: Vec<String> = fields.list("interfaces");
    let mut names: Vec<_> = patterns
        .iter()
        .map(|one| one.trim().trim_matches(['^', '$']).replace("\\.", "."))
        .collect();
    if names
        .iter()
        .any(|name| name.contains(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c)))
    {
        fields.note(
            "interfaces",
            "Lodestone takes names, and not patterns. It will use the link that has the \
             address's subnet.",
        );
        names.clear();
    }
    let nodes = Vec::from_iter(fields.take("nodeSelector"));
    for pool in pools {
        let L2 { interfaces, .. } = pool.spec.parameters.l2.get_or_insert_default();
        interfaces.extend(
            names.iter().filter(|name| !interfaces.contains(name)).cloned().collect::<Vec<_>>(),
        );
        pool.add_nodes(nodes.clone());
    }
}

fn note_selector(fields: &mut Fields, field: &str) {
    if !selectors::requirements(&fields.take(field).unwrap_or_default()).is_empty() {
        fields.note(field, FOR_EVERY_SERVICE);
    }
}

fn add_route(mut fields: Fields, bgp: &mut Option<Bgp>) {
    let kind = fields.text("advertisementType");
    let mut service = fields.nested("service");
    let addresses: Vec<String> = service.list("addresses");
    if kind.as_deref() != Some("Service") || !addresses.iter().any(|one| one == "LoadBalancerIP") {
        return fields.give_up(
            "advertisementType",
            "Lodestone announces only its own addresses. Keep Cilium's session for this.",
        );
    }
    if addresses.len() > 1 {
        service.note(
            "addresses",
            "Lodestone announces only its own. Keep Cilium's session for the others.",
        );
    }
    note_selector(&mut fields, "selector");
    let (all, mut attributes) =
        (&mut bgp.get_or_insert_default().attributes, fields.nested("attributes"));
    all.local_pref = all.local_pref.or(attributes.take("localPreference"));
    let mut communities = attributes.nested("communities");
    for field in ["standard", "wellKnown", "large"] {
        for text in communities.list::<String>(field) {
            match text.parse().map(Community::Standard).or_else(|_| text.parse::<Community>()) {
                Ok(community) if all.communities.contains(&community.to_string()) => {}
                Ok(community) => all.communities.push(community.to_string()),
                Err(error) => communities.note(field, error.to_string()),
            }
        }
    }
}

fn add_peers(object: &Value, objects: &Objects, plan: &mut ImportPlan) {
    let notes = plan.notes;
    let mut fields = notes.spec(object);
    let nodes: Option<LabelSelector> = fields.take("nodeSelector");
    for mut instance in fields.each("bgpInstances") {
        instance.skip(&["name"]);
        let local = instance.take("localASN");
        for mut peer in instance.each("peers") {
            let Some(((local, remote), address)) = local
                .zip(peer.take("peerASN").filter(|asn| *asn > 0))
                .zip(peer.text("peerAddress"))
            else {
                peer.give_up(
                    "peerAddress",
                    "Lodestone needs both AS numbers and an address, so the peer is left out.",
                );
                continue;
            };
            let mut spec = PublicIPPeerSpec {
                peer_address: Some(address),
                node_selector: nodes.clone(),
                ..peer_spec(local, remote)
            };
            let mut reference = peer.nested("peerConfigRef");
            reference.skip(&["group", "kind"]);
            if let Some(wanted) = reference.text("name") {
                match objects.of("CiliumBGPPeerConfig").find(|config| name(config) == wanted) {
                    Some(config) => configure(notes.spec(config), &mut spec),
                    None => reference.note(
                        "name",
                        "That configuration was not read, so the peer has Lodestone's defaults.",
                    ),
                }
            }
            let own_name = peer
                .text("name")
                .unwrap_or_default()
                .to_lowercase()
                .replace(|c: char| !c.is_ascii_alphanumeric(), "-");
            plan.add_peer(
                object,
                format!("{}-{own_name}", name(object)).trim_end_matches('-'),
                spec,
            );
        }
    }
}

fn configure(mut fields: Fields, spec: &mut PublicIPPeerSpec) {
    spec.peer_port = fields.nested("transport").take("peerPort").unwrap_or(spec.peer_port);
    spec.multihop = fields.take::<u8>("ebgpMultihop").is_some_and(|hops| hops > 1);
    let mut timers = fields.nested("timers");
    spec.hold_time_seconds = timers.take("holdTimeSeconds").unwrap_or(spec.hold_time_seconds);
    if timers
        .take::<u16>("keepAliveTimeSeconds")
        .is_some_and(|time| time != spec.hold_time_seconds / 3)
    {
        timers.note("keepAliveTimeSeconds", "Lodestone's is a third of the hold time.");
    }
    let mut restart = fields.nested("gracefulRestart");
    restart.skip(&["enabled"]);
    spec.restart_time_seconds =
        restart.take("restartTimeSeconds").unwrap_or(spec.restart_time_seconds);
    spec.password_secret_name = fields.text("authSecretRef");
    if let Some(secret) = &spec.password_secret_name {
        fields.note("authSecretRef", format!("Copy Secret {secret} into Lodestone's namespace."));
    }
    if !fields.list::<Value>("families").is_empty() {
        fields.note(
            "families",
            "The peer is told of every class that uses BGP, in both families. A class's \
             peerSelector narrows that.",
        );
    }
}
