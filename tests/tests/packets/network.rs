//! The test thread's own network namespace.

use std::cell::Cell;
use std::process::Command;

use rustix::thread::{UnshareFlags, unshare_unsafe};
use xtask::process::{Run, wait_until};

/// The index of the uplink. The other end of every veth here has the next index.
pub const UPLINK: u32 = 10;
/// The pods of node1 that have a link.
pub const PODS: [u8; 3] = [2, 3, 4];

pub const fn pod_link(pod: u8) -> u32 {
    10 * pod as u32
}

/// The uplink and its routes. All nodes of a test share them, so the node in another subnet finds
/// the others behind the router.
const UPLINK_SETUP: &str = "\
link add eth0 index 10 address 02:00:00:00:00:01 up type veth peer wire index 11
link set wire up
address add 203.0.113.99/24 dev eth0
address add 2001:db8:113::99/64 dev eth0 nodad
neighbour add 203.0.113.1 lladdr 02:00:00:00:00:fe dev eth0
neighbour add 2001:db8:113::1 lladdr 02:00:00:00:00:fe dev eth0
neighbour add 203.0.113.11 lladdr 02:00:00:00:00:fe dev eth0
neighbour add 203.0.113.12 lladdr 02:00:00:00:00:fe dev eth0
neighbour add 2001:db8:113::11 lladdr 02:00:00:00:00:fe dev eth0
neighbour add 2001:db8:113::12 lladdr 02:00:00:00:00:fe dev eth0
route add default via 203.0.113.1
route add default via 2001:db8:113::1
";

fn pod_setup(pod: u8) -> String {
    let (link, mac) = (pod_link(pod), "02:00:00:00:00:01");
    let mut commands = format!(
        "link add pod{pod} index {link} address {mac} up type veth peer inside{pod} index {}\n\
         link set inside{pod} up\n",
        link + 1
    );
    for ip in [format!("10.244.1.{pod}"), format!("fd00:244:1::{pod}")] {
        commands += &format!(
            "route add {ip} dev pod{pod}\nneighbour add {ip} lladdr 02:00:00:00:00:fd dev pod{pod}\n"
        );
    }
    commands
}

pub fn isolate_thread() {
    thread_local!(static ISOLATED: Cell<bool> = const { Cell::new(false) });
    if ISOLATED.replace(true) {
        return;
    }
    // SAFETY: the file descriptor table stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }
        .expect("packet tests need root; `cargo xtask test` sees to it");
    for (setting, value) in [
        ("ipv4/conf/all/forwarding", "1"),
        ("ipv6/conf/all/forwarding", "1"),
        ("ipv4/conf/all/rp_filter", "0"),
        ("ipv4/conf/default/rp_filter", "0"),
    ] {
        std::fs::write(format!("/proc/sys/net/{setting}"), value).unwrap();
    }
    // Other nodes' pods are behind a link that has no programs, as in an overlay.
    let overlay = "route add 10.244.0.0/16 dev pod4\nroute add fd00:244::/32 dev pod4\n";
    let commands = [UPLINK_SETUP.into(), PODS.map(pod_setup).concat(), overlay.into()].concat();
    Command::new("ip").args(["-batch", "-"]).feed(&commands).unwrap();
    // The kernel starts a link's queue some time after its carrier, and drops packets until then.
    let are_up = || {
        let links = Command::new("ip").args(["-oneline", "link", "show", "type", "veth"]).read()?;
        Ok(links.lines().all(|link| link.contains("state UP")))
    };
    wait_until("the links are up", are_up).unwrap();
}
