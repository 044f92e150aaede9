//! Decides whether Lodestone or the CNI serves a Service's packets.

use k8s_openapi::api::core::v1::ServiceSpec;
use kube::api::ObjectMeta;
use lodestone_api::DATAPATH_ANNOTATION;

use crate::object::MetaExt;

const CILIUM_INGRESS_LABEL: &str = "cilium.io/ingress";
/// Cilium is retiring this label in favour of `GATEWAY_LABEL`, which other Gateways use too.
const CILIUM_GATEWAY_LABEL: &str = "io.cilium.gateway/owning-gateway";
const GATEWAY_LABEL: &str = "gateway.networking.k8s.io/gateway-name";
const CILIUM_GATEWAY_PREFIX: &str = "cilium-gateway-";

pub struct Datapath {
    /// The CNI serves the packets.
    pub is_delegated: bool,
    /// The Service belongs to Cilium's Gateway or Ingress, whose ports need no endpoints.
    pub is_cilium_proxy: bool,
    /// The datapath annotation has an unknown value, and is ignored.
    pub is_misspelt: bool,
}

impl Datapath {
    pub fn of(meta: &ObjectMeta, spec: &ServiceSpec) -> Self {
        let value = meta.annotation(DATAPATH_ANNOTATION).unwrap_or_default().trim();
        let is_asked_for = value.eq_ignore_ascii_case("cni");
        let is_cilium_proxy = !has_selector(spec) && is_cilium_owned(meta);
        Self {
            is_delegated: is_asked_for || is_cilium_proxy,
            is_cilium_proxy,
            is_misspelt: !is_asked_for && !value.is_empty(),
        }
    }
}

pub fn has_selector(spec: &ServiceSpec) -> bool {
    spec.selector.as_ref().is_some_and(|selector| !selector.is_empty())
}

/// Whether Cilium made the Service for an Ingress or a Gateway, which its own proxy serves.
fn is_cilium_owned(meta: &ObjectMeta) -> bool {
    let name = meta.name.as_deref().unwrap_or_default();
    meta.label(CILIUM_INGRESS_LABEL) == Some("true")
        || meta.label(CILIUM_GATEWAY_LABEL).is_some()
        || meta.label(GATEWAY_LABEL).is_some() && name.starts_with(CILIUM_GATEWAY_PREFIX)
}
