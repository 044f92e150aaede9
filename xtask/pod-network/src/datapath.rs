//! The programs and their pins. The daemon loads them once, and the plugin only attaches them.

#[path = "../../../agent-ebpf/src/pod_network/pod.rs"]
mod pod;

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{Array, HashMap, Map, MapData};
use aya::programs::links::FdLink;
use aya::programs::tc::TcAttach;
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType};
use ipnet::IpNet;

use self::pod::{Address, Pod};
use crate::DaemonOptions;

const PINS: &str = "/sys/fs/bpf/pod-network";
/// Multicast, broadcast and link-local destinations, which no route leads to.
const ON_LINK: [&str; 3] = ["224.0.0.0/3", "fe80::/10", "ff00::/8"];

type Hooks = [(&'static str, TcAttachType); 2];
const UPLINK: Hooks = [("from_uplink", TcAttachType::Ingress), ("to_uplink", TcAttachType::Egress)];
const VETH: Hooks = [("from_pod", TcAttachType::Ingress), ("to_pod", TcAttachType::Egress)];

// SAFETY: the struct holds only integers, and has no padding.
unsafe impl aya::Pod for Pod {}

fn pin(name: &str) -> PathBuf {
    Path::new(PINS).join(name)
}

/// Whether the programs are loaded. The map of pods is pinned last, so it marks a complete load.
fn is_loaded() -> bool {
    pin("PODS").exists()
}

/// Loads and pins the programs, unless an earlier daemon has, so that a restart disturbs no pod.
pub fn load(options: &DaemonOptions) -> Result<()> {
    if is_loaded() {
        return Ok(());
    }
    let uplink = index_of(&options.uplink)?;
    // Remove what a daemon left if it was killed half way through loading.
    let _ = fs::remove_dir_all(PINS);
    fs::create_dir_all(pin("links")).with_context(|| format!("cannot create {PINS}"))?;
    let object = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/pod_network.o"));
    let mut ebpf = Ebpf::load(object)?;
    for (name, program) in ebpf.programs_mut() {
        let program: &mut SchedClassifier = program.try_into()?;
        program.load().with_context(|| format!("cannot load {name}"))?;
        program.pin(pin(name))?;
    }
    let mut map = |name| ebpf.take_map(name).with_context(|| format!("there is no map {name}"));
    let mut node = Array::try_from(map("NODE")?)?;
    for address in &options.addresses {
        node.set(address.is_ipv6().into(), &key(*address), 0)?;
    }
    let mut inside = LpmTrie::try_from(map("INSIDE")?)?;
    let on_link = ON_LINK.map(|range| range.parse::<IpNet>().expect("a valid range"));
    for range in options.cluster.iter().chain(&on_link) {
        let length = 128 - range.max_prefix_len() + range.prefix_len();
        inside.insert(&Key::new(length.into(), key(range.network())), &0_u8, 0)?;
    }
    attach(uplink, UPLINK)?;
    Ok(map("PODS")?.pin(pin("PODS"))?)
}

pub struct Pods(HashMap<MapData, Address, Pod>);

impl Pods {
    pub fn open() -> Result<Self> {
        ensure!(is_loaded(), "the pod network's daemon has not loaded its programs");
        Ok(Self(Map::HashMap(MapData::from_pin(pin("PODS"))?).try_into()?))
    }

    pub fn add(&mut self, veth: &str, macs: [[u8; 6]; 2], addresses: &[IpAddr]) -> Result<()> {
        let link = index_of(veth)?;
        for address in addresses {
            self.0.insert(&key(*address), &Pod { link, macs }, 0)?;
        }
        attach(link, VETH)
    }

    /// Forgets the pods whose veths are gone, as a runtime need not say which address one had.
    /// Another plugin may be doing the same, so an entry that has vanished is no error.
    pub fn sweep(&mut self) -> Result<()> {
        let pods: Vec<_> = self.0.iter().flatten().collect();
        let links = fs::read_dir("/sys/class/net")?.flatten();
        let links: Vec<_> = links.flat_map(|link| index_of(link.file_name())).collect();
        for (address, pod) in pods.iter().filter(|(_, pod)| !links.contains(&pod.link)) {
            let _ = self.0.remove(address);
            for (name, _) in VETH {
                let _ = fs::remove_file(link_pin(pod.link, name));
            }
        }
        Ok(())
    }
}

fn attach(link: u32, hooks: Hooks) -> Result<()> {
    for (name, attach_type) in hooks {
        let mut program = SchedClassifier::from_pin(pin(name))?;
        let last = TcAttach::Tcx { attach_type, order: LinkOrder::last() };
        let id = program.attach(link, last).with_context(|| format!("cannot attach {name}"))?;
        FdLink::try_from(program.take_link(id)?)?.pin(link_pin(link, name))?;
    }
    Ok(())
}

fn link_pin(link: u32, program: &str) -> PathBuf {
    pin(&format!("links/{link}-{program}"))
}

fn index_of(link: impl AsRef<Path>) -> Result<u32> {
    let file = Path::new("/sys/class/net").join(link).join("ifindex");
    let index = fs::read_to_string(&file).with_context(|| file.display().to_string())?;
    Ok(index.trim().parse()?)
}

fn key(address: IpAddr) -> Address {
    let octets = match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    };
    std::array::from_fn(|word| u32::from_ne_bytes(octets.as_chunks().0[word]))
}
