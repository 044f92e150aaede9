//! Serves a class through MetalLB, with one IPAddressPool that assigns nothing by itself, and its
//! advertisements.

use lodestone_api::address::parts;
use lodestone_api::{Community, Parameters};
use serde_json::{Value, json};
use tonic::Status;

use crate::contract::{ADDRESSES, Class, KEY, Object, PinRule};
use crate::parameters::option;
use crate::{Backend, marks, parameters};

const FIELDS: [&str; 7] = [
    "nodeSelector",
    "l2.interfaces",
    "bgp.communities",
    "bgp.localPref",
    "options.namespace",
    "options.peers",
    "options.pool",
];

pub struct MetalLb;

impl Backend for MetalLb {
    fn name(&self) -> &'static str {
        "metallb.cozystack.io"
    }

    fn pin(&self, _: &Class) -> Result<PinRule, Status> {
        let rivals = [
            "metallb.universe.tf/loadBalancerIPs",
            "metallb.universe.tf/address-pool",
            "metallb.io/address-pool",
        ];
        Ok(PinRule {
            annotations: marks([("metallb.io/loadBalancerIPs", ADDRESSES)]),
            shared_annotations: marks([("metallb.io/allow-shared-ip", KEY)]),
            rival_annotations: rivals.map(String::from).into(),
            ..PinRule::default()
        })
    }

    fn objects(&self, class: &Class) -> Result<Vec<Object>, Status> {
        let parameters = parameters(class, &FIELDS)?;
        let adopted = option(&parameters, "pool");
        let name = adopted.map_or_else(|| format!("lodestone-{}", class.name), String::from);
        let object = |kind: &str, spec: Option<Value>| Object {
            api_version: "metallb.io/v1beta1".into(),
            kind: kind.into(),
            plural: format!("{}s", kind.to_lowercase()),
            namespace: option(&parameters, "namespace").unwrap_or("metallb-system").into(),
            name: name.clone(),
            // MetalLB refuses a pool with no addresses.
            spec: spec.filter(|_| !class.cidrs.is_empty()).map(|spec| spec.to_string()),
            outlives_class: adopted.is_some(),
        };
        let pool =
            object("IPAddressPool", Some(json!({"addresses": class.cidrs, "autoAssign": false})));
        let [l2, bgp] = advertisements(&parameters, &name)?;
        // An adopted pool has its advertisements already.
        Ok(match adopted {
            Some(_) => vec![pool],
            None => vec![pool, object("L2Advertisement", l2), object("BGPAdvertisement", bgp)],
        })
    }
}

fn advertisements(parameters: &Parameters, pool: &str) -> Result<[Option<Value>; 2], Status> {
    let mut common = json!({"ipAddressPools": [pool]});
    if let Some(selector) = &parameters.node_selector {
        common["nodeSelectors"] = json!([selector]);
    }
    let mut l2 = common.clone();
    if let Some(settings) = &parameters.l2 {
        l2["interfaces"] = json!(settings.interfaces);
    }
    let Some(settings) = &parameters.bgp else { return Ok([Some(l2), None]) };
    let mut bgp = common;
    let communities = settings.attributes.communities.iter().flat_map(|entry| parts(entry));
    let communities: Result<Vec<_>, _> =
        communities.map(|one| one.parse::<Community>().map(|c| c.to_string())).collect();
    bgp["communities"] = json!(communities.map_err(|error| Status::invalid_argument(format!(
        "spec.parameters.bgp.communities: {error}"
    )))?);
    bgp["peers"] = parts(option(parameters, "peers").unwrap_or_default()).collect();
    if let Some(preference) = settings.attributes.local_pref {
        bgp["localPref"] = preference.into();
    }
    Ok([parameters.l2.as_ref().map(|_| l2), Some(bgp)])
}
