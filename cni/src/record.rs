//! A pod's network, from a CNI result or from the runtime's record of one.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::{fs, io};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// Where libcni keeps its records, for every runtime that uses it.
pub const RESULTS_DIR: &str = "/var/lib/cni/results";
/// The link of a pod's default network. Its loopback has a record too.
pub const POD_LINK: &str = "eth0";

/// A pod's network, as the CNI made it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub addresses: Vec<IpAddr>,
    /// The links on the node's side. One should be the pod's veth.
    pub host_links: Vec<String>,
}

/// The parts that we read of a CNI result, of version 0.3 or later.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct CniResult {
    interfaces: Vec<ResultInterface>,
    ips: Vec<ResultAddress>,
}

#[derive(Clone, Deserialize)]
struct ResultInterface {
    #[serde(default)]
    name: String,
    #[serde(default)]
    sandbox: String,
}

#[derive(Clone, Deserialize)]
struct ResultAddress {
    address: IpNet,
}

#[derive(Default, Deserialize)]
pub struct Annotations {
    /// containerd passes these, and other runtimes may not.
    #[serde(rename = "io.kubernetes.cri.pod-annotations")]
    pub of_pod: Option<BTreeMap<String, String>>,
}

/// libcni's `cniCacheV1`. The runtime writes it once the pod has its network, and before it starts.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    pub container_id: String,
    pub network_name: String,
    pub capability_args: Annotations,
    cni_args: Vec<(String, String)>,
    result: CniResult,
}

impl Record {
    /// Whether a file of [`RESULTS_DIR`] is about a default network. Names are `NETWORK-SANDBOX-LINK`.
    pub fn is_of_a_pod_link(file_name: &str) -> bool {
        file_name.rsplit_once('-').is_some_and(|(_, link)| link == POD_LINK)
    }

    pub fn read(path: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(path)?)?)
    }

    pub fn attachment(&self) -> Option<Attachment> {
        let arguments: Vec<_> = self.cni_args.iter().map(|(key, v)| (&**key, &**v)).collect();
        Attachment::new(&arguments, self.result.clone())
    }
}

impl Attachment {
    /// `None` for a container that is not a Kubernetes pod.
    pub fn new(arguments: &[(&str, &str)], result: CniResult) -> Option<Self> {
        let argument =
            |name| arguments.iter().find(|(key, _)| *key == name).map(|(_, v)| v.to_string());
        let on_host = result.interfaces.into_iter().filter(|link| link.sandbox.is_empty());
        // kube-ovn leaves its veth out of the result, and names it after the sandbox.
        let of_kube_ovn = argument("K8S_POD_INFRA_CONTAINER_ID").map(|id| format!("{id:.12}_h"));
        let addresses = result.ips.iter().map(|ip| ip.address.addr());
        Some(Self {
            namespace: argument("K8S_POD_NAMESPACE")?,
            name: argument("K8S_POD_NAME")?,
            uid: argument("K8S_POD_UID").unwrap_or_default(),
            addresses: addresses.filter(|ip| !ip.is_loopback()).collect(),
            host_links: on_host.map(|link| link.name).chain(of_kube_ovn).collect(),
        })
    }
}
