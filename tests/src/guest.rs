//! A network namespace behind a pod, which plays a virtual machine or a host in a VPC.

use std::fs;
use std::process::Child;

use xtask::process::{Run, command, wait_until};

use crate::{Netns, RunningPod};

/// A machine on a private network behind a pod: a VPC's member, or a virtual machine.
pub struct Guest(Child);

impl Guest {
    /// Every guest has the same addresses, as tenants' private networks overlap.
    pub const ADDRESSES: [&str; 2] = ["10.0.2.2", "fd00:2::2"];
    const GATEWAYS: [&str; 2] = ["10.0.2.1", "fd00:2::1"];

    pub fn behind(pod: &RunningPod) -> Self {
        // The sleep runs out only if the test is killed before it can kill the guest.
        let child = command("unshare").args(["--net", "sleep", "3600"]).spawn();
        let guest = Self(child.expect("unshare starts"));
        let name = format!("/proc/{}/comm", guest.0.id());
        wait_until("the guest has a network", || Ok(fs::read_to_string(&name)? == "sleep\n"))
            .expect("the guest starts");
        guest.netns().ip("link set lo up");
        guest.plug_into(pod);
        guest
    }

    /// Reconnects the guest to this pod's `net1`, keeping the guest's addresses and connections.
    pub fn plug_into(&self, pod: &RunningPod) {
        self.netns().command("ip").args(["link", "delete", "eth0"]).read().ok();
        // Multus may already have given the pod a `net1`.
        Netns::from(pod).command("ip").args(["link", "delete", "net1"]).read().ok();
        let pod = Netns::from(pod);
        pod.ip(&format!("link add net1 type veth peer name eth0 netns {}", self.0.id()));
        for (netns, link, [v4, v6]) in
            [(pod, "net1", Self::GATEWAYS), (self.netns(), "eth0", Self::ADDRESSES)]
        {
            netns.sysctl(&[&format!("net.ipv6.conf.{link}.accept_dad=0")]);
            netns.ip(&format!(
                "address add {v4}/24 dev {link}\naddress add {v6}/64 dev {link} nodad\n\
                 link set {link} up mtu 1400"
            ));
        }
        self.netns()
            .ip(&Self::GATEWAYS.map(|via| format!("route add default via {via}\n")).concat());
    }

    pub fn netns(&self) -> Netns {
        Netns::Process(self.0.id())
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
