//! The kinds of uplink that nodes have, and changes to them while the agent runs.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::ensure;
use aya::programs::TcAttachType;
use etherparse::{IpFragOffset, IpNumber, Ipv4Header, PacketBuilder};
use lodestone_proto::agent::Hook;
use lodestone_tests::ForeignProgram;
use socket2::{Domain, Protocol, Socket, Type};

use crate::site::{CLIENT, PORT, PUBLIC, Site, echo_on, ip, until};

/// This is one test, because each start of the agent is slow under emulation.
#[test]
fn the_agent_follows_its_uplink_through_every_change() {
    let mut site = Site::new();
    site.add_cable("eth0", true);
    site.address("eth0", "eth0");
    site.start_agent(&[]);
    site.until_hooked("eth0", Hook::Xdp);
    site.until_served(1400);
    refuses_at_once_and_hides_the_nodes_own_ports(&site);
    takes_fragments_in_any_order(&site);
    the_pod_learns_a_smaller_path_mtu(&site);

    follows_a_default_route_that_is_a_nexthop_object(&site);

    site.node.ip("link set eth0 address 02:00:00:00:00:99");
    site.outside.ip("neighbour flush dev eth0");
    site.until_served(1400);
    assert!(
        site.outside.ip(&format!("neighbour show {}", PUBLIC[0])).contains("02:00:00:00:00:99")
    );

    site.node.ip("link delete eth0");
    site.add_cable("eth1", true);
    let foreign = site.node.within(|| ForeignProgram::xdp("eth1"));
    site.address("eth1", "eth1");
    assert_eq!(site.until_hooked("eth1", Hook::Tc), "another XDP program is attached");
    site.until_served(1400);
    site.until_fault("another XDP program on eth1");
    drop(foreign);
    site.until_hooked("eth1", Hook::Xdp);
    stays_ahead_of_another_tc_program(&site);

    // With offloads on, packets reach the programs oversized and with unfinished checksums.
    site.node.ip("link delete eth1");
    site.add_cable("eth2", false);
    site.node.ip("link add br0 up type bridge\nlink set eth2 master br0");
    site.address("eth2", "br0");
    assert_eq!(site.until_hooked("br0", Hook::Tc), "the driver has no native XDP");
    site.until_served(1400);
    // With offload off, the node completes the checksums, and the outside verifies them.
    site.node.run("ethtool --features br0 tx off");
    site.node.run("ethtool --features pod tx off");
    site.until_served(1400);

    site.outside.ip("link set eth2 mtu 9000");
    site.node.ip("link set eth2 mtu 9000\nlink set br0 mtu 9000");
    site.until_served(8900);
}

fn follows_a_default_route_that_is_a_nexthop_object(site: &Site) {
    // Without the compatibility mode, a route has nothing but the object's ID.
    site.node.set(&[("ipv4/nexthop_compat_mode", "0")]);
    site.outside.ip("address add 203.0.113.2/24 dev eth0");
    site.node.ip("nexthop add id 1 via 203.0.113.2 dev eth0
                  nexthop add id 2 group 1
                  nexthop add id 3 via 2001:db8:113::1 dev eth0
                  route replace default nhid 2
                  route replace ::/0 nhid 3");
    site.until_gateways("eth0", &["203.0.113.2", "2001:db8:113::1"]);
    site.node.ip("nexthop replace id 1 via 203.0.113.1 dev eth0");
    site.until_gateways("eth0", &["203.0.113.1", "2001:db8:113::1"]);
    site.until_served(1400);
}

#[test]
fn restarts_break_nothing_and_cleanup_leaves_only_other_peoples_programs() {
    let mut site = Site::new();
    site.add_cable("eth0", true);
    site.address("eth0", "eth0");
    site.node.run("tc qdisc add dev eth0 clsact");
    // A classic BPF program that lets every packet pass.
    let mut add_filter = site.node.command("tc");
    add_filter.args("filter add dev eth0 ingress bpf da bytecode".split(' ')).arg("1,6 0 0 0");
    xtask::process::Run::read(&mut add_filter).unwrap();
    let programs = |site: &Site| {
        let filters = ["ingress", "egress"]
            .map(|side| site.node.run(&format!("tc filter show dev eth0 {side}")));
        (filters, site.node.ip("link show eth0").contains("xdp"))
    };
    let before = programs(&site);

    site.start_agent(&[]);
    site.until_served(64);
    let open = site.lasting_connection();
    site.stop_agent();
    echo_on(&open, 0).unwrap();
    site.start_agent(&["--hook=tc"]);
    site.until_hooked("eth0", Hook::Tc);
    echo_on(&open, 0).unwrap();
    site.until_served(64);

    site.clean_up();
    until("the node is as it was", || {
        ensure!(programs(&site) == before, "{:?}", programs(&site));
        ensure!(site.echo_datagram(0, 64).is_err(), "it is still served");
        Ok(())
    });
}

/// Checks that ours stays first. Behind a program that accepts every packet, it would translate no
/// reply.
fn stays_ahead_of_another_tc_program(site: &Site) {
    let _first = site.node.within(|| ForeignProgram::tc_first("eth1", TcAttachType::Egress));
    site.until_fault("another TC program on eth1");
    site.until_served(64);
}

fn refuses_at_once_and_hides_the_nodes_own_ports(site: &Site) {
    let _sshd = site.node.within(|| TcpListener::bind("[::]:22")).unwrap();
    for public in PUBLIC.map(ip) {
        let connect = |port, seconds| {
            let (address, limit) = (SocketAddr::new(public, port), Duration::from_secs(seconds));
            site.outside
                .within(|| TcpStream::connect_timeout(&address, limit))
                .map(drop)
                .map_err(|e| e.kind())
        };
        assert_eq!(connect(PORT + 1, 60), Err(ErrorKind::ConnectionRefused));
        assert_eq!(connect(22, 1), Err(ErrorKind::TimedOut));

        let socket = site.outside.within(|| UdpSocket::bind("[::]:0")).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        socket.connect((public, PORT + 1)).and_then(|()| socket.send(b"?")).unwrap();
        assert_eq!(socket.recv(&mut []).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
}

fn takes_fragments_in_any_order(site: &Site) {
    site.until_served(5000);

    let socket = UdpSocket::from(site.client_socket(0, Type::DGRAM, Protocol::UDP).unwrap());
    let [src, dst] =
        [CLIENT[0], PUBLIC[0]].map(|ip| ip.parse::<std::net::Ipv4Addr>().unwrap().octets());
    let (payload, mut whole) = ([7; 3000], Vec::new());
    let builder = PacketBuilder::ipv4(src, dst, 64).udp(socket.local_addr().unwrap().port(), PORT);
    builder.write(&mut whole, &payload).unwrap();
    let raw = site
        .outside
        .within(|| Socket::new(Domain::IPV4, Type::RAW, Some(libc::IPPROTO_RAW.into())))
        .unwrap();

    let mut identification = 0;
    until("the datagram has come back", || {
        identification += 1;
        for (index, piece) in whole[20..].chunks(1200).enumerate().rev() {
            let mut header = Ipv4Header::new(piece.len() as u16, 64, IpNumber::UDP, src, dst)?;
            (header.identification, header.dont_fragment, header.more_fragments) =
                (identification, false, index < 2);
            header.fragment_offset = IpFragOffset::try_new(index as u16 * 150)?;
            raw.send_to(&[&header.to_bytes(), piece].concat(), &SocketAddr::from((dst, 0)).into())?;
        }
        let mut received = [0; 3001];
        let length = socket.recv(&mut received)?;
        ensure!(received[..length] == payload);
        Ok(())
    });
}

/// The node's own route is the narrow link, so it is the node that sends the error.
fn the_pod_learns_a_smaller_path_mtu(site: &Site) {
    site.node.ip(&format!(
        "route add {} via 203.0.113.1 mtu lock 1300\nroute add {} via 2001:db8:113::1 mtu lock 1300",
        CLIENT[0], CLIENT[1]
    ));
    site.until_served(64);
    for client in CLIENT {
        assert!(site.pod.ip(&format!("route get {client}")).contains("mtu 1300"));
    }
}
