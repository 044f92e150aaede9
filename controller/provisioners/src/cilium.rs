//! Serves a class through Cilium, with one CiliumLoadBalancerIPPool that is open only to Services
//! which the controller labels.

use lodestone_api::CLASS_LABEL;
use serde_json::json;
use tonic::Status;

use crate::contract::{ADDRESSES, Class, KEY, Object, PinRule};
use crate::parameters::option;
use crate::{Backend, marks, parameters};

const MAX_LABEL_VALUE: usize = 63;

pub struct Cilium;

impl Backend for Cilium {
    fn name(&self) -> &'static str {
        "cilium.cozystack.io"
    }

    fn pin(&self, class: &Class) -> Result<PinRule, Status> {
        if class.name.len() > MAX_LABEL_VALUE {
            return Err(Status::invalid_argument("its name must fit a label: 63 characters."));
        }
        Ok(PinRule {
            annotations: marks([("lbipam.cilium.io/ips", ADDRESSES)]),
            shared_annotations: marks([("lbipam.cilium.io/sharing-key", KEY)]),
            labels: marks([(CLASS_LABEL, &class.name)]),
            rival_annotations: vec!["io.cilium/lb-ipam-ips".into()],
            ..PinRule::default()
        })
    }

    fn objects(&self, class: &Class) -> Result<Vec<Object>, Status> {
        let parameters = parameters(class, &["options.pool"])?;
        let adopted = option(&parameters, "pool");
        // When a block changes, Cilium takes back every address in it. So blocks are the class's
        // ranges as written, and the label keeps other Services out.
        let blocks =
            class.ranges.iter().map(|range| json!({"start": range.first, "stop": range.last}));
        let spec = json!({
            "blocks": Vec::from_iter(blocks),
            "serviceSelector": {"matchLabels": {CLASS_LABEL: class.name}},
        });
        Ok(vec![Object {
            api_version: "cilium.io/v2".into(),
            kind: "CiliumLoadBalancerIPPool".into(),
            plural: "ciliumloadbalancerippools".into(),
            namespace: String::new(),
            name: adopted.map_or_else(|| format!("lodestone-{}", class.name), String::from),
            spec: Some(spec.to_string()),
            outlives_class: adopted.is_some(),
        }])
    }
}
