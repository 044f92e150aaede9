//! Maps links to pods. The hook reports new pods. Those that started without the hook, or while no
//! agent ran, are found in the container runtime's records.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use lodestone_cni::{Attachment, Record};

use crate::host::{Host, HostLink};
use crate::plan::{Sandbox, Sandboxes};

pub struct Recorded {
    pub sandbox: String,
    pub network: String,
    pub written: SystemTime,
    pod: Attachment,
}

pub struct Registry {
    results_dir: PathBuf,
    /// The runtime's records, by file name.
    records: BTreeMap<String, Recorded>,
    /// Each link's pod, and when that pod got its network.
    pods: BTreeMap<u32, (SystemTime, Attachment)>,
}

impl Registry {
    pub fn new(results_dir: PathBuf) -> Self {
        Self { results_dir, records: BTreeMap::new(), pods: BTreeMap::new() }
    }

    pub fn learn(&mut self, pod: &Attachment, host: &Host) {
        if let Some(link) = link_of(pod, host) {
            self.pods.insert(link.index, (SystemTime::now(), pod.clone()));
        }
    }

    pub fn read_records(&mut self, host: &Host) {
        let mut known = std::mem::take(&mut self.records);
        for file in fs::read_dir(&self.results_dir).into_iter().flatten().flatten() {
            let name = file.file_name().to_string_lossy().into_owned();
            // A record that is half written is read next time.
            let read = || Record::is_of_a_pod_link(&name).then(|| read(&file))?;
            let record = known.remove(&name).or_else(read);
            self.records.extend(record.map(|record| (name, record)));
        }
        for Recorded { written, pod, .. } in self.records.values() {
            // Calico gives each sandbox of a pod the same link name, and a crash leaves old
            // records.
            if let Some(link) = link_of(pod, host)
                && self.pods.get(&link.index).is_none_or(|(then, _)| then < written)
            {
                self.pods.insert(link.index, (*written, pod.clone()));
            }
        }
    }

    pub fn records(&self) -> impl Iterator<Item = &Recorded> {
        self.records.values()
    }

    pub fn pod_on(&self, link: u32) -> Option<&Attachment> {
        self.pods.get(&link).map(|(_, pod)| pod)
    }

    pub fn sandboxes(
        &mut self,
        host: &Host,
        mut has_other_programs: impl FnMut(u32) -> bool,
    ) -> Sandboxes {
        self.pods.retain(|link, _| host.links.contains_key(link));
        let sandbox = |(&index, (_, pod)): (&u32, &(_, Attachment))| {
            // Open vSwitch hands packets to the kernel on a port of its own choosing.
            let is_a_bridge =
                |master: &u32| host.links.get(master).is_some_and(|master| master.is_bridge);
            let master = host.links[&index].master;
            let routed_on =
                master.map_or(Some(index), |m| Some(m).filter(is_a_bridge)).unwrap_or(0);
            let has_other_programs = has_other_programs(index);
            (index, Sandbox { pod: pod.clone(), has_other_programs, routed_on })
        };
        self.pods.iter().map(sandbox).collect()
    }
}

fn link_of<'a>(pod: &Attachment, host: &'a Host) -> Option<&'a HostLink> {
    host.links.values().find(|link| link.paired && pod.host_links.contains(&link.name))
}

fn read(file: &fs::DirEntry) -> Option<Recorded> {
    let (record, written) =
        (Record::read(&file.path()).ok()?, file.metadata().ok()?.modified().ok()?);
    let pod = record.attachment()?;
    Some(Recorded { sandbox: record.container_id, network: record.network_name, written, pod })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;

    #[test]
    fn a_link_belongs_to_the_newest_record_of_a_pods_default_network() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, seconds, addresses: &[&str]| {
            let ips: Vec<_> = addresses.iter().map(|address| json!({"address": address})).collect();
            let record = json!({
                "cniArgs": [
                    ["K8S_POD_NAMESPACE", "tenant"],
                    ["K8S_POD_NAME", "vm"],
                    ["K8S_POD_INFRA_CONTAINER_ID", "0123456789abcdef"],
                ],
                "result": {"interfaces": [{"name": "eth0", "sandbox": "/netns"}], "ips": ips},
            });
            let file = fs::File::create(dir.path().join(name)).unwrap();
            serde_json::to_writer(&file, &record).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
        };
        write("a-before-a-crash-eth0", 1, &["10.16.0.7/16"]);
        write("kube-ovn-0123456789abcdef-eth0", 2, &["10.16.0.8/16"]);
        write("cni-loopback-0123456789abcdef-lo", 3, &["127.0.0.1/8", "::1/128"]);
        let link = HostLink {
            index: 9,
            name: "0123456789ab_h".into(),
            paired: true,
            ..HostLink::default()
        };
        let host = Host { links: [(9, link)].into(), ..Host::default() };

        let mut registry = Registry::new(dir.path().into());
        registry.read_records(&host);
        assert_eq!(format!("{:?}", registry.pod_on(9).unwrap().addresses), "[10.16.0.8]");
    }
}
