//! Builders for the objects that scenarios create. [`Manifest::with`] sets whatever has no method.

use std::marker::PhantomData;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::Resource;
use lodestone_api::{CLAIM_ANNOTATION, EgressIdentity, PublicIPClaim, PublicIPClass};
use serde_json::{Value, json};
use xtask::image::Image;

use crate::Host;

/// The HTTP port of [`load_balancer`]. It differs from its target port, to exercise translation.
pub const HTTP: u16 = 80;
pub const TOOLBOX_HTTP: u16 = 8080;
pub const UDP_ECHO: u16 = 8081;
pub const TCP_ECHO: u16 = 8082;

/// An object of kind `K` as raw JSON, so that a scenario can also send an invalid one.
#[derive(Clone, Debug)]
pub struct Manifest<K> {
    pub(crate) json: Value,
    kind: PhantomData<K>,
}

impl<K: Resource<DynamicType = ()>> Manifest<K> {
    pub fn new(name: &str) -> Self {
        let json = json!({
            "apiVersion": K::api_version(&()),
            "kind": K::kind(&()),
            "metadata": {"name": name},
        });
        Self { json, kind: PhantomData }
    }

    /// Applies a JSON merge patch: objects merge, lists are replaced, and null removes.
    pub fn with(mut self, patch: Value) -> Self {
        json_patch::merge(&mut self.json, &patch);
        self
    }

    pub fn spec(self, patch: Value) -> Self {
        self.with(json!({"spec": patch}))
    }

    pub fn annotated(self, key: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"annotations": {key: value}}}))
    }

    pub fn labelled(self, key: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"labels": {key: value}}}))
    }
}

/// A claim on one IPv4 address of the default class.
pub fn claim(name: &str) -> Manifest<PublicIPClaim> {
    Manifest::new(name).spec(json!({}))
}

impl Manifest<PublicIPClaim> {
    pub fn dual(self) -> Self {
        self.spec(json!({"family": "Dual"}))
    }

    pub fn class(self, name: &str) -> Self {
        self.spec(json!({"className": name}))
    }
}

pub fn class(name: &str, addresses: &[&str]) -> Manifest<PublicIPClass> {
    Manifest::new(name).spec(json!({"parameters": {"addresses": addresses}}))
}

/// A dual-stack ClusterIP Service on [`HTTP`], [`UDP_ECHO`] and [`TCP_ECHO`], in front of the
/// [`toolbox`] of the same name.
pub fn service(name: &str) -> Manifest<Service> {
    Manifest::new(name).spec(json!({
        "ipFamilyPolicy": "RequireDualStack",
        "selector": {"app": name},
        "ports": [
            {"name": "http", "port": HTTP, "targetPort": TOOLBOX_HTTP},
            {"name": "udp-echo", "port": UDP_ECHO, "protocol": "UDP"},
            {"name": "tcp-echo", "port": TCP_ECHO},
        ],
    }))
}

/// A [`service`] of type LoadBalancer.
pub fn load_balancer(name: &str) -> Manifest<Service> {
    service(name).spec(json!({"type": "LoadBalancer"}))
}

impl Manifest<Service> {
    pub fn claiming(self, claim: &str) -> Self {
        self.annotated(CLAIM_ANNOTATION, claim)
    }
}

/// A Deployment of one toolbox pod, labelled `app: <name>`.
pub fn toolbox(name: &str) -> Manifest<Deployment> {
    Manifest::new(name).spec(json!({
        "replicas": 1,
        "selector": {"matchLabels": {"app": name}},
        "template": {
            "metadata": {"labels": {"app": name}},
            "spec": {
                // The lab has no cluster DNS, and the kubelet would warn about that in Events.
                "dnsPolicy": "Default",
                "automountServiceAccountToken": false,
                // With thousands of Services, their environment variables would be too many for a
                // process to start.
                "enableServiceLinks": false,
                "containers": [{
                    "name": "toolbox",
                    "image": Image::Toolbox.reference(),
                    "imagePullPolicy": "IfNotPresent",
                    "readinessProbe": {
                        "httpGet": {"port": TOOLBOX_HTTP},
                        "periodSeconds": 1,
                        // A busy machine must not make a pod unready in mid-scenario.
                        "timeoutSeconds": 10,
                    },
                }],
            },
        },
    }))
}

impl Manifest<Deployment> {
    pub fn replicas(self, count: u32) -> Self {
        self.spec(json!({"replicas": count}))
    }

    pub fn on(self, node: Host) -> Self {
        self.pod_spec(json!({"nodeName": node.to_string()}))
    }

    pub fn pod_spec(self, patch: Value) -> Self {
        self.spec(json!({"template": {"spec": patch}}))
    }

    pub fn pods_labelled(self, key: &str, value: &str) -> Self {
        self.spec(json!({"template": {"metadata": {"labels": {key: value}}}}))
    }

    /// Annotates the pods so that they get the claim's addresses whole.
    pub fn claiming(self, claim: &str) -> Self {
        self.spec(json!({"template": {"metadata": {"annotations": {CLAIM_ANNOTATION: claim}}}}))
    }

    /// Makes the pods keep serving while they terminate, until
    /// [`Namespace::finish_terminating`](crate::Namespace::finish_terminating) is called.
    pub fn lingering(self) -> Self {
        let wait = ["sh", "-c", "until [ -e /tmp/go ]; do sleep 0.2; done"];
        self.container(json!({"lifecycle": {"preStop": {"exec": {"command": wait}}}}))
            .pod_spec(json!({"terminationGracePeriodSeconds": 300}))
    }

    /// Changes the toolbox's container.
    pub fn container(mut self, patch: Value) -> Self {
        json_patch::merge(&mut self.json["spec"]["template"]["spec"]["containers"][0], &patch);
        self
    }

    /// Converts the Deployment to a bare pod with the same name and template.
    pub fn pod(self) -> Manifest<Pod> {
        let name = self.json["metadata"]["name"].as_str().unwrap_or_default();
        Manifest::new(name).with(self.json["spec"]["template"].clone())
    }
}

/// An EgressIdentity that gives the pods of the [`toolbox`] called `name` the claim of that name.
pub fn identity(name: &str) -> Manifest<EgressIdentity> {
    let selector = json!({"matchLabels": {"app": name}});
    Manifest::new(name).spec(json!({"claimName": name, "podSelector": selector}))
}
