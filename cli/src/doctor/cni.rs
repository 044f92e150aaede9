//! What `doctor` says of the CNI and its mode.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use lodestone_api::PublicIPNode;

use crate::cluster::Cluster;
use crate::findings::{CheckState, Findings};
use crate::output::join;

/// The namespaces in which Cilium's installers and Cozystack put its ConfigMap. Searching every
/// namespace could find a tenant's ConfigMap of the same name.
const CILIUM_NAMESPACES: [&str; 4] = ["kube-system", "cozy-cilium", "cilium", "cilium-system"];
const MOST_NODES_NAMED: usize = 3;

pub type CiliumConfig = BTreeMap<String, String>;

/// Reads Cilium's ConfigMap. It only adds detail, so any failure to read it gives `None`.
pub async fn cilium_config(cluster: &Cluster) -> Option<CiliumConfig> {
    for namespace in CILIUM_NAMESPACES {
        if let Ok(found) = cluster.within(namespace).api::<ConfigMap>().get("cilium-config").await {
            return found.data;
        }
    }
    None
}

pub fn check<'a>(
    nodes: impl IntoIterator<Item = &'a PublicIPNode>,
    cilium: Option<&CiliumConfig>,
    findings: &mut Findings,
) {
    let mut by_network = BTreeMap::<_, Vec<_>>::new();
    for node in nodes {
        if let Some(status) = node.status.as_ref().filter(|status| !status.pod_network.is_empty()) {
            by_network.entry(&status.pod_network).or_default().push(node.name_any());
        }
    }
    if by_network.is_empty() {
        findings.add("CNI", CheckState::Unknown, "No agent has seen a pod on its node yet.");
    }
    for (network, names) in by_network {
        let nodes = match names.len() {
            ..=MOST_NODES_NAMED => join(names),
            count => format!("{count} nodes"),
        };
        findings.add("CNI", CheckState::Ok, format!("{network}, on {nodes}."));
    }
    if let Some(config) = cilium {
        findings.add("Cilium", CheckState::Ok, cilium_mode(config));
    }
}

fn cilium_mode(config: &CiliumConfig) -> String {
    let get = |key: &str, default| config.get(key).map_or(default, |value| value.trim());
    let is_on = |key, default| get(key, default).eq_ignore_ascii_case("true");
    let routing = match get("routing-mode", "tunnel") {
        "tunnel" => format!("tunnel ({})", get("tunnel-protocol", "vxlan")),
        other => other.into(),
    };
    let replaces_kube_proxy = is_on("kube-proxy-replacement", "false");
    let masquerades = is_on("enable-ipv4", "true") && is_on("enable-ipv4-masquerade", "true")
        || is_on("enable-ipv6", "true") && is_on("enable-ipv6-masquerade", "true");
    let masquerade = match (masquerades, is_on("enable-bpf-masquerade", "false")) {
        (false, _) => "off",
        (true, true) => "eBPF",
        (true, false) => "iptables",
    };
    // Cilium falls back to the host's stack wherever it needs netfilter, whatever it is told.
    let skips_stack = replaces_kube_proxy
        && masquerade != "iptables"
        && !is_on("enable-host-legacy-routing", "false");
    format!(
        "Routing: {routing}. kube-proxy replacement: {}. Masquerade: {masquerade}. Host routing: {}.",
        if replaces_kube_proxy { "on" } else { "off" },
        if skips_stack { "eBPF" } else { "legacy" },
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::faults::tests::node;

    #[test]
    fn each_pod_network_is_named_with_its_nodes() {
        let mut nodes = Vec::from(["a", "b", "c", "d"].map(|name| node(name, "cilium-cni", None)));
        nodes.extend([node("e", "ptp", None), node("f", "", None)]);
        let mut findings = Findings::default();
        check(&nodes, None, &mut findings);
        let details: Vec<_> = findings.items.iter().map(|finding| &finding.detail).collect();
        assert_eq!(details, ["cilium-cni, on 4 nodes.", "ptp, on e."]);
    }

    #[test]
    fn ciliums_mode_is_the_one_that_it_ends_up_in() {
        let mode = |settings: &str| {
            let pairs = settings.split(' ').filter_map(|setting| setting.split_once('='));
            cilium_mode(&pairs.map(|(key, value)| (key.into(), value.into())).collect())
        };
        assert_eq!(
            mode(""),
            "Routing: tunnel (vxlan). kube-proxy replacement: off. Masquerade: iptables. Host \
             routing: legacy."
        );
        let fast = "routing-mode=native kube-proxy-replacement=true enable-bpf-masquerade=true";
        assert_eq!(
            mode(fast),
            "Routing: native. kube-proxy replacement: on. Masquerade: eBPF. Host routing: eBPF."
        );
        assert!(mode("kube-proxy-replacement=true").ends_with("legacy."));
        assert!(mode(&format!("{fast} enable-host-legacy-routing=true")).ends_with("legacy."));
    }
}
