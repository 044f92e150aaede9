//! What the controller keeps of a Service.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{self, LoadBalancerIngress};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::api::ObjectMeta;
use lodestone_api::address::{IpFamily, parse_networks};
use lodestone_api::condition::{SERVICE_ATTACHED, SERVICE_PINNED};
use lodestone_api::{
    CLAIM_ANNOTATION, LOAD_BALANCER_CLASS, Reason, SOURCE_RANGES_ANNOTATION, SWITCHING_ANNOTATION,
};
use lodestone_proto::agent::Protocol;
use lodestone_proto::limits::SOURCE_RANGES_OF_A_SERVICE;

use super::datapath::{Datapath, has_selector};
use crate::object::{Key, MetaExt};

/// The `ipMode` that tells kube-proxy and the CNI to leave an address alone.
const PROXY: &str = "Proxy";
/// The `ipMode` that tells kube-proxy and the CNI to serve an address.
const VIP: &str = "VIP";
const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;

pub struct ServiceView {
    /// The metadata, without labels and annotations.
    pub metadata: ObjectMeta,
    pub balancer: Balancer,
    /// The value of the claim annotation.
    pub named_claim: Option<String>,
    pub datapath: Datapath,
    pub has_selector: bool,
    /// The value of `publishNotReadyAddresses`.
    pub publishes_unready: bool,
    pub families: Vec<IpFamily>,
    /// The ports, with their names.
    pub ports: BTreeMap<ExposedPort, String>,
    /// The timeout of `sessionAffinity: ClientIP`, or 0.
    pub affinity_seconds: u32,
    /// The only clients that may connect, or `None` if the Service does not restrict them.
    source_ranges: Option<Vec<IpNet>>,
    /// Whether `externalTrafficPolicy` is `Local`.
    pub local: bool,
    pub external_ips: Vec<IpAddr>,
    pub ingress: Vec<LoadBalancerIngress>,
    pub conditions: Vec<Condition>,
    pub is_switching: bool,
    pub has_load_balancer_ip: bool,
    /// All the Service's annotations and labels. They are kept only while its status records a pin.
    pub marks: Marks,
}

pub type Marks = BTreeMap<Mark, String>;

/// The key of an annotation or a label.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    Annotation(String),
    Label(String),
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Annotation(key) => write!(f, "annotation {key}"),
            Self::Label(key) => write!(f, "label {key}"),
        }
    }
}

impl Mark {
    fn parse(text: &str) -> Option<Self> {
        match text.split_once(' ')? {
            ("annotation", key) => Some(Self::Annotation(key.into())),
            ("label", key) => Some(Self::Label(key.into())),
            _ => None,
        }
    }
}

/// Which load balancer a Service asks for, by its type and its `loadBalancerClass`.
#[derive(Clone, Copy, PartialEq)]
pub enum Balancer {
    None,
    Ours,
    Any,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExposedPort {
    pub protocol: Protocol,
    pub number: u16,
}

impl fmt::Display for ExposedPort {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let protocol = self.protocol.as_str_name().trim_start_matches("PROTOCOL_");
        write!(f, "{protocol}/{}", self.number)
    }
}

impl ServiceView {
    pub fn new(service: v1::Service) -> Self {
        let (meta, spec) = (service.metadata, service.spec.unwrap_or_default());
        let status = service.status.unwrap_or_default();
        let family = |name: &String| if name == "IPv6" { IpFamily::IPv6 } else { IpFamily::IPv4 };
        let families: Vec<_> = spec.ip_families.iter().flatten().map(family).collect();
        let ports = spec.ports.iter().flatten().filter_map(served_port).collect();
        let conditions = status.conditions.unwrap_or_default();
        let mut marks = Marks::new();
        if conditions.iter().any(|condition| condition.type_ == SERVICE_PINNED) {
            let [annotations, labels] =
                [&meta.annotations, &meta.labels].map(|all| all.clone().unwrap_or_default());
            marks
                .extend(annotations.into_iter().map(|(key, value)| (Mark::Annotation(key), value)));
            marks.extend(labels.into_iter().map(|(key, value)| (Mark::Label(key), value)));
        }
        Self {
            is_switching: meta.annotation(SWITCHING_ANNOTATION).is_some(),
            has_load_balancer_ip: spec.load_balancer_ip.as_ref().is_some_and(|ip| !ip.is_empty()),
            marks,
            balancer: match (spec.type_.as_deref(), spec.load_balancer_class.as_deref()) {
                (Some("LoadBalancer"), None) => Balancer::Any,
                (Some("LoadBalancer"), Some(LOAD_BALANCER_CLASS)) => Balancer::Ours,
                (Some("LoadBalancer"), _) => Balancer::Other,
                _ => Balancer::None,
            },
            named_claim: (meta.annotation(CLAIM_ANNOTATION).map(str::trim))
                .filter(|name| !name.is_empty())
                .map(String::from),
            datapath: Datapath::of(&meta, &spec),
            has_selector: has_selector(&spec),
            publishes_unready: spec.publish_not_ready_addresses == Some(true),
            affinity_seconds: affinity_seconds(&spec),
            source_ranges: source_ranges(&meta, &spec),
            local: spec.external_traffic_policy.as_deref() == Some("Local"),
            external_ips: spec.external_ips.iter().flatten().flat_map(|ip| ip.parse()).collect(),
            ingress: status.load_balancer.and_then(|status| status.ingress).unwrap_or_default(),
            conditions,
            metadata: ObjectMeta { labels: None, annotations: None, ..meta },
            families,
            ports,
        }
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// The clients of `family` that may connect. `None` means all.
    pub fn source_ranges(&self, family: IpFamily) -> Option<Vec<IpNet>> {
        let all = self.source_ranges.as_ref()?.iter().copied();
        let ranges: Vec<_> = all.filter(|range| IpFamily::of(range.addr()) == family).collect();
        ranges.iter().all(|range| range.prefix_len() > 0).then_some(ranges)
    }

    pub fn has_too_many_source_ranges(&self) -> bool {
        self.source_ranges.as_ref().is_some_and(|all| all.len() > SOURCE_RANGES_OF_A_SERVICE)
    }

    /// The claim that the Service names or, if it names none, the one that `autoClaim` would make.
    pub fn claim(&self) -> Option<Key> {
        let wanted = match self.balancer {
            Balancer::Ours | Balancer::Any => true,
            // The other `loadBalancerClass` may be that of the claim's backend.
            Balancer::Other => self.named_claim.is_some(),
            Balancer::None => false,
        };
        (wanted && !self.metadata.is_terminating()).then(|| {
            let name = self.named_claim.clone().unwrap_or_else(|| format!("auto-{}", self.name()));
            Key { name, ..Key::of(&self.metadata) }
        })
    }

    pub fn is(&self, type_: &str) -> bool {
        self.conditions.iter().any(|c| c.type_ == type_ && c.status == "True")
    }

    /// The annotations and labels that the controller has written to pin the Service, or is about
    /// to write. The record is in the status, where a tenant cannot remove it to keep an address.
    pub fn recorded_pin(&self) -> Option<impl Iterator<Item = Mark>> {
        let record = self.conditions.iter().find(|c| c.type_ == SERVICE_PINNED)?;
        Some(record.message.split(", ").filter_map(Mark::parse))
    }

    pub fn ip_mode(&self) -> &'static str {
        if self.datapath.is_delegated { VIP } else { PROXY }
    }

    /// Whether the Service's status tells the CNI to serve `ip`.
    pub fn offers_to_cni(&self, ip: IpAddr) -> bool {
        let is_it = |entry: &&LoadBalancerIngress| entry.ip.iter().any(|own| own.parse() == Ok(ip));
        self.ingress.iter().filter(is_it).any(|entry| entry.ip_mode.as_deref() != Some(PROXY))
    }

    /// The entries of `status.loadBalancer` that something else wrote. Lodestone always writes its
    /// entries together with its condition, and never beside a pin. Other load balancers write the
    /// mode `VIP` too, so such an entry is Lodestone's only if the condition's message has its
    /// address.
    pub fn foreign_ingress(&self) -> impl Iterator<Item = &LoadBalancerIngress> {
        let attached = self.is(SERVICE_ATTACHED) && self.recorded_pin().is_none();
        let record = self
            .conditions
            .iter()
            .find(|c| c.type_ == SERVICE_ATTACHED && c.reason == Reason::Delegated);
        let is_ours = move |entry: &LoadBalancerIngress| {
            let words = record.into_iter().flat_map(|record| record.message.split(' '));
            let mut words = words.map(|word| word.trim_end_matches([',', '.']));
            entry.ip_mode.as_deref() == Some(PROXY)
                || words.any(|word| entry.ip.as_deref() == Some(word))
        };
        self.ingress.iter().filter(move |entry| !attached || !is_ours(entry))
    }

    /// The addresses that the Service has from anything other than Lodestone.
    pub fn foreign_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let ingress = self.foreign_ingress().filter_map(|entry| entry.ip.as_ref()?.parse().ok());
        ingress.chain(self.external_ips.iter().copied())
    }
}

fn served_port(port: &v1::ServicePort) -> Option<(ExposedPort, String)> {
    let protocol = match port.protocol.as_deref() {
        None | Some("TCP") => Protocol::Tcp,
        Some("UDP") => Protocol::Udp,
        Some("SCTP") => Protocol::Sctp,
        Some(_) => return None,
    };
    let number = port.port.try_into().ok()?;
    Some((ExposedPort { protocol, number }, port.name.clone().unwrap_or_default()))
}

fn affinity_seconds(spec: &v1::ServiceSpec) -> u32 {
    if spec.session_affinity.as_deref() != Some("ClientIP") {
        return 0;
    }
    let config = spec.session_affinity_config.as_ref().and_then(|config| config.client_ip.as_ref());
    let timeout = config.and_then(|config| config.timeout_seconds?.try_into().ok());
    timeout.unwrap_or(DEFAULT_AFFINITY_SECONDS)
}

/// Reads the source ranges from the spec, or from the annotation if the spec has none. A range that
/// cannot be parsed admits no client.
fn source_ranges(meta: &ObjectMeta, spec: &v1::ServiceSpec) -> Option<Vec<IpNet>> {
    let field = spec.load_balancer_source_ranges.iter().flatten();
    let mut field = field.flat_map(|entry| parse_networks(entry)).peekable();
    let annotation = meta.annotation(SOURCE_RANGES_ANNOTATION).filter(|_| field.peek().is_none());
    let mut ranges = field.chain(annotation.into_iter().flat_map(parse_networks)).peekable();
    ranges.peek()?;
    Some(ranges.flatten().take(SOURCE_RANGES_OF_A_SERVICE + 1).collect())
}
