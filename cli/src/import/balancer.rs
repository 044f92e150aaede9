//! What MetalLB and Cilium have in common: pools, and Services with addresses from them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use lodestone_api::address::{RangeError, networks, parse_ranges, parts};
use lodestone_api::condition::SERVICE_ATTACHED;
use lodestone_api::{
    CLAIM_ANNOTATION, CLASS_LABEL, LOAD_BALANCER_CLASS, Parameters, PublicIPClassSpec, Reason,
    SHARING_KEY_ANNOTATION, Sharing,
};
use serde_json::Value;

use super::plan::{ImportPlan, class_spec};
use super::source::{Objects, annotation, items, name, namespace, reported, text};
use super::{cozy_proxy, selectors};
use crate::output::join;

pub struct Balancer {
    /// The load balancer's name, as in the name of its provisioner.
    pub name: &'static str,
    /// The annotations by which a Service asks for specific addresses.
    pub pins: &'static [&'static str],
    pub sharing_keys: &'static [&'static str],
    /// Annotations that the controller removes, or that can no longer be added.
    pub obsolete: &'static [&'static str],
    pub selects_by_label: bool,
}

pub struct SourcePool<'a> {
    pub object: &'a Value,
    pub ranges: Vec<RangeInclusive<IpAddr>>,
    /// The spec of the Lodestone class that would replace the pool.
    pub spec: PublicIPClassSpec,
    /// The node selectors of all the pool's advertisements. A node needs to match only one.
    pub nodes: Vec<LabelSelector>,
}

impl<'a> SourcePool<'a> {
    /// Returns `None` for a pool that Lodestone generated from a class, which needs no import.
    pub fn new(object: &'a Value) -> Option<Self> {
        let is_rendered = items(&object["metadata"]["ownerReferences"])
            .any(|owner| owner["kind"] == "PublicIPClass");
        (!is_rendered).then(|| Self {
            object,
            ranges: Vec::new(),
            spec: class_spec(),
            nodes: Vec::new(),
        })
    }

    /// Adds an entry's ranges. Like MetalLB and Cilium, it reads `10.1.2.3/8` as `10.0.0.0/8`.
    pub fn add_range(&mut self, entry: &str) -> Result<(), RangeError> {
        for range in parse_ranges(entry) {
            let range = match range {
                Err(RangeError::HostBits(net)) => net.network()..=net.broadcast(),
                other => other?,
            };
            let text = match networks(*range.start(), *range.end()).collect::<Vec<_>>()[..] {
                [only] => only.to_string(),
                _ => format!("{}-{}", range.start(), range.end()),
            };
            self.spec.parameters.addresses.push(text);
            self.ranges.push(range);
        }
        Ok(())
    }

    /// Adds an advertisement's node selectors. An advertisement without any applies to every node.
    pub fn add_nodes(&mut self, selectors: Vec<LabelSelector>) {
        self.nodes.extend(if selectors.is_empty() {
            vec![LabelSelector::default()]
        } else {
            selectors
        });
    }
}

impl Balancer {
    pub fn translate(&self, objects: &Objects, pools: Vec<SourcePool>, plan: &mut ImportPlan) {
        let pools: Vec<_> = pools
            .into_iter()
            .map(|pool| (pool.ranges.clone(), self.add_classes(pool, plan)))
            .collect();
        let class_of = |ip: &IpAddr| {
            pools
                .iter()
                .find(|(ranges, _)| ranges.iter().any(|range| range.contains(ip)))
                .map(|(_, class)| class)
        };
        for group in self.groups(objects, plan) {
            let classes: BTreeSet<_> = group.addresses.iter().map(class_of).collect();
            if let Some(class) =
                classes.iter().flatten().next().filter(|_| self.selects_by_label && !plan.is_direct)
            {
                for service in &group.services {
                    let edit = plan.edit(service);
                    edit.labels.insert(CLASS_LABEL.into(), class.to_string());
                    edit.comes_first = true;
                }
            }
            let [v4, v6] = [IpAddr::is_ipv4, IpAddr::is_ipv6]
                .map(|is| group.addresses.iter().filter(|ip| is(ip)).count());
            let namespaces: BTreeSet<_> =
                group.services.iter().map(|service| namespace(service)).collect();
            let obstacle = match Vec::from_iter(classes)[..] {
                [None] => "is in no pool that was read",
                _ if group.services.iter().any(|service| cozy_proxy::serves(service)) => {
                    "is cozy-proxy's. Run import cozy-proxy"
                }
                _ if namespaces.len() > 1 => {
                    "is shared across namespaces, and a claim is in one. Bring the \
                     Services together"
                }
                _ if v4 > 1 || v6 > 1 => "is more than the one of each family that a claim has",
                [Some(class)] => {
                    self.add_claim(&group, class, plan);
                    continue;
                }
                _ => "is from two pools, and a claim has one class. Put both ranges in one pool",
            };
            for service in group.services {
                plan.notes.add(
                    service,
                    "status.loadBalancer",
                    format!("It gets no claim: {} {obstacle}.", join(&group.addresses)),
                );
            }
        }
    }

    /// Adds the classes for a pool, and returns the name of the one that gets its addresses.
    fn add_classes(
        &self,
        SourcePool { object, mut spec, nodes, .. }: SourcePool,
        plan: &mut ImportPlan,
    ) -> String {
        let pool = name(object);
        spec.parameters.node_selector = selectors::any_of(&nodes).unwrap_or_else(|()| {
            plan.notes.add(object, "the nodes that announce it", selectors::TOO_MANY);
            None
        });
        if spec.parameters.l2.is_none() && spec.parameters.bgp.is_none() {
            plan.notes.add(
                object,
                "spec",
                format!("Nothing announces it. Class lodestone-{pool} would, by ARP and NDP."),
            );
        }
        if plan.is_direct {
            return plan.add_class(&format!("lodestone-{pool}"), spec);
        }
        let options = [("pool", pool), ("namespace", namespace(object))]
            .into_iter()
            .filter(|(_, value)| !value.is_empty());
        let parameters = Parameters {
            addresses: std::mem::take(&mut spec.parameters.addresses),
            exclude: std::mem::take(&mut spec.parameters.exclude),
            options: options.map(|(key, value)| (key.into(), value.into())).collect(),
            ..Parameters::default()
        };
        let backends = PublicIPClassSpec {
            provisioner: format!("{}.cozystack.io", self.name),
            parameters,
            ..spec.clone()
        };
        plan.add_class(&format!("lodestone-{pool}"), spec);
        plan.add_class(&format!("{}-{pool}", self.name), backends)
    }

    fn add_claim(&self, group: &Group, class: &str, plan: &mut ImportPlan) {
        let first = group.services[0];
        let named =
            group.services.iter().find_map(|service| annotation(service, &[CLAIM_ANNOTATION]));
        let (claim_name, key) =
            (named.unwrap_or(name(first)), annotation(first, self.sharing_keys));
        let sharing = if key.is_some() || group.services.len() > 1 {
            Sharing::Shared
        } else {
            Sharing::Exclusive
        };
        let key = key.filter(|_| !plan.is_direct);
        let Some(claim) =
            plan.reserve(first, (namespace(first), claim_name), class, &group.addresses, sharing)
        else {
            return;
        };
        claim.metadata.annotations =
            key.map(|key| [(SHARING_KEY_ANNOTATION.into(), key.into())].into());
        for service in &group.services {
            plan.edit(service).claims = vec![claim_name.into()];
            let stale_keys = self
                .pins
                .iter()
                .chain(self.obsolete)
                .filter(|key| annotation(service, &[key]).is_some());
            let fields = stale_keys.map(|key| format!("metadata.annotations[{key}]"));
            let fields = fields.chain(
                service["spec"]["loadBalancerIP"].as_str().map(|_| "spec.loadBalancerIP".into()),
            );
            for field in fields.filter(|_| named.is_none()) {
                plan.notes.add(
                    service,
                    &field,
                    "The claim takes its place. Remove it from the Service's manifest.",
                );
            }
            if items(&service["spec"]["externalIPs"]).next().is_some() {
                plan.notes.add(service, "spec.externalIPs", "Lodestone does not serve these.");
            }
            if plan.is_direct && service["spec"]["loadBalancerClass"].is_string() {
                plan.notes.add(
                    service,
                    "spec.loadBalancerClass",
                    format!("Create it again with none, or with {LOAD_BALANCER_CLASS}."),
                );
            }
        }
    }

    /// Groups the Services that share an address, directly or through another Service.
    fn groups<'a>(&self, objects: &'a Objects, plan: &ImportPlan) -> Vec<Group<'a>> {
        let is_theirs = |service: &&Value| {
            service["spec"]["type"] == "LoadBalancer"
                && service["spec"]["loadBalancerClass"] != LOAD_BALANCER_CLASS
        };
        let is_served_by_us = |service: &Value| {
            let status = &service["status"];
            let is_delegated = items(&status["conditions"]).any(|one| {
                one["type"] == SERVICE_ATTACHED && one["reason"] == Reason::Delegated.as_str()
            });
            let mut ingress = items(&status["loadBalancer"]["ingress"]);
            annotation(service, &[CLAIM_ANNOTATION]).is_some()
                && (is_delegated || ingress.any(|entry| entry["ipMode"] == "Proxy"))
        };
        let services =
            objects.of("Service").filter(is_theirs).filter(|service| !is_served_by_us(service));
        let allocated: BTreeSet<_> = services.clone().flat_map(reported).collect();
        let (mut groups, mut group_of) = (Vec::<Group>::new(), BTreeMap::<IpAddr, usize>::new());
        for service in services {
            let mut addresses = reported(service);
            if addresses.is_empty() {
                // A saved manifest has no status, but may ask for an address.
                let asked = annotation(service, self.pins)
                    .unwrap_or(text(&service["spec"]["loadBalancerIP"]));
                addresses = parts(asked).flat_map(str::parse).collect();
            }
            if addresses.is_empty()
                || reported(service).is_empty() && !addresses.is_disjoint(&allocated)
            {
                plan.notes.add(
                    service,
                    "status.loadBalancer",
                    "It has no address to keep. Give it a claim.",
                );
                continue;
            }
            let mut group = Group { services: vec![service], addresses };
            for earlier in BTreeSet::from_iter(
                group.addresses.iter().filter_map(|ip| group_of.get(ip).copied()),
            ) {
                let Group { services, addresses } = std::mem::take(&mut groups[earlier]);
                group.services.splice(0..0, services);
                group.addresses.extend(addresses);
            }
            group_of.extend(group.addresses.iter().map(|ip| (*ip, groups.len())));
            groups.push(group);
        }
        groups.retain(|group| !group.services.is_empty());
        groups
    }
}

#[derive(Default)]
struct Group<'a> {
    services: Vec<&'a Value>,
    addresses: BTreeSet<IpAddr>,
}
