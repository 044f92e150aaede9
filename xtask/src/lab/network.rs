//! The wires: a switch with a bridge for each subnet, and the client behind the router.

use anyhow::{Result, ensure};

use super::{Fabric, Family, Host, Options, Subnet, bird};
use crate::process::{Run, in_parallel};

/// A new namespace inherits some settings from the machine. These make every lab the same.
const HOST_SETTINGS: &[&str] = &[
    "net.ipv4.conf.all.rp_filter=0",
    "net.ipv4.conf.default.rp_filter=0",
    "net.ipv6.conf.all.accept_dad=0",
    "net.ipv6.conf.default.accept_dad=0",
];

/// The switch snoops multicast, as real ones do, so a host hears a neighbour solicitation only if
/// it has joined the group. Intervals are in hundredths of a second.
const BRIDGE: &str = "up type bridge mcast_snooping 1 mcast_querier 1 \
    mcast_mld_version 2 mcast_igmp_version 3 mcast_hash_max 65536 \
    mcast_query_interval 1000 mcast_query_response_interval 100";

/// Cuts are nftables rules, which leave a port's carrier and learned MACs alone, so no host is
/// told.
const CUT_FILTER: &str = "
table bridge lab {
    set cut { type ifname; }
    chain from_host { type filter hook prerouting priority 0; iifname @cut drop; }
    chain to_host { type filter hook postrouting priority 0; oifname @cut drop; }
}";

/// The router drops a packet with a public source that arrives on the management network.
const MANAGEMENT_FILTER: &str = "
table inet lab {
    chain sources {
        type filter hook prerouting priority 0;
        iifname mgmt0 fib saddr . iif oif missing counter drop;
    }
}";

pub(super) fn build(options: &Options) -> Result<()> {
    options.fabric.record()?;
    for host in options.hosts() {
        host.create()?;
        host.sysctl(HOST_SETTINGS)?;
        set_forwarding(host, matches!(host, Host::Router | Host::Node(_)))?;
        host.ip("link set lo up")?;
    }
    // A switch does not look at IP headers, which bridge netfilter would check and reassemble.
    Host::Switch.sysctl(&[
        "net.bridge.bridge-nf-call-iptables=0",
        "net.bridge.bridge-nf-call-ip6tables=0",
    ])?;
    Host::Switch.nft(CUT_FILTER)?;
    match options.fabric {
        Fabric::L2 => build_subnet(Subnet::Public, options.node_hosts().chain([Host::Control]))?,
        Fabric::Split => build_split(options)?,
        Fabric::Bgp => build_racks(options)?,
    }
    // Scenarios learn that an address is silent when `control` has asked for it three times.
    Host::Control.sysctl(&[
        "net.ipv4.neigh.eth0.retrans_time_ms=400",
        "net.ipv6.neigh.eth0.retrans_time_ms=400",
    ])?;
    connect_client()
}

fn set_forwarding(host: Host, on: bool) -> Result<()> {
    let settings = ["net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"]
        .map(|key| format!("{key}={}", u8::from(on)));
    host.sysctl(&settings.each_ref().map(String::as_str))
}

fn build_split(options: &Options) -> Result<()> {
    ensure!(
        options.nodes > 1,
        "the split fabric needs a node on the public segment and one off it"
    );
    build_subnet(Subnet::Management, options.node_hosts().chain([Host::Control]))?;
    build_subnet(Subnet::Public, (1..options.nodes).map(Host::Node))?;
    Host::Router.nft(MANAGEMENT_FILTER)?;
    options.node_hosts().try_for_each(|node| node.sysctl(&["net.ipv4.conf.all.rp_filter=1"]))
}

fn build_racks(options: &Options) -> Result<()> {
    build_subnet(Subnet::Public, [Host::Control])?;
    in_parallel(1..=options.nodes, |rack| build_subnet(Subnet::Rack(rack), [Host::Node(rack)]))?;
    // Each connection takes its own path, as on a hardware router.
    Host::Router.sysctl(&[
        "net.ipv4.fib_multipath_hash_policy=1",
        "net.ipv6.fib_multipath_hash_policy=1",
    ])?;
    bird::start(options)
}

/// Connects `hosts` and the router, which is in every subnet, to the subnet's bridge.
fn build_subnet(subnet: Subnet, hosts: impl IntoIterator<Item = Host>) -> Result<()> {
    let bridge = subnet.bridge();
    Host::Switch.ip(&format!("link add {bridge} {BRIDGE}"))?;
    in_parallel(hosts.into_iter().chain([Host::Router]), |host| {
        let port = subnet.port(host);
        add_cable(subnet, host, Host::Switch, &port)?;
        // A veth takes frames from its peer's XDP program only while it runs NAPI, which GRO turns on.
        Host::Switch.command("ethtool").args(["--features", &port, "gro", "on"]).read()?;
        Host::Switch.ip(&format!("link set {port} master {bridge}"))?;
        configure(subnet, host)
    })
}

fn connect_client() -> Result<()> {
    add_cable(Subnet::Client, Host::Client, Host::Router, &Subnet::Client.link(Host::Router))?;
    [Host::Router, Host::Client].into_iter().try_for_each(|host| configure(Subnet::Client, host))
}

/// Joins the host's interface in `subnet` to `port` of `peer`.
fn add_cable(subnet: Subnet, host: Host, peer: Host, port: &str) -> Result<()> {
    let (link, mac, netns) = (subnet.link(host), subnet.mac(host), peer.netns());
    host.ip(&format!("link add {link} address {mac} type veth peer name {port} netns {netns}"))?;
    for (host, link) in [(host, &*link), (peer, port)] {
        // With offload, a veth passes on oversized frames with unfinished checksums. A wire does not.
        host.command("ethtool").args(["--features", link, "tx", "off"]).read()?;
        host.ip(&format!("link set {link} up"))?;
    }
    Ok(())
}

fn configure(subnet: Subnet, host: Host) -> Result<()> {
    for family in Family::BOTH {
        let (address, length) = (subnet.address(host, family), family.subnet_length());
        host.ip(&format!("address add {address}/{length} dev {}", subnet.link(host)))?;
        if host != Host::Router && Fabric::current().home_of(host) == subnet {
            host.ip(&format!("route add default via {}", subnet.address(Host::Router, family)))?;
        }
    }
    Ok(())
}

pub(super) fn cut(host: Host) -> Result<()> {
    Host::Switch.nft(&format!("add {}", cut_element(host)?))
}

pub(super) fn heal(host: Host) -> Result<()> {
    // Adding the element first keeps the deletion from failing for a host that is not cut off.
    Host::Switch.nft(&format!("add {0}\ndelete {0}", cut_element(host)?))
}

pub(super) fn heal_all() -> Result<()> {
    Host::Switch.nft("flush set bridge lab cut")
}

fn cut_element(host: Host) -> Result<String> {
    ensure!(!matches!(host, Host::Client | Host::Switch), "{host} has no port on the switch");
    let management = Subnet::Management.port(host);
    Ok(format!("element bridge lab cut {{ \"{host}\", \"{management}\" }}"))
}
