//! What needs kernel modules that a test machine may lack: VLANs, bonds, SCTP, IPVS and pktgen.

use std::collections::BTreeSet;
use std::net::{IpAddr, TcpStream, UdpSocket};

use lodestone_agent::host::packet_socket::Receiver;
use lodestone_proto::agent::Hook;
use lodestone_tests::generator::{FIRST_PORT, Generator, Stream};
use socket2::Protocol;

use crate::site::{CLIENT, POD, POD_PORT, PORT, PUBLIC, Site, echo_on, ip, serve_streams, until};

const BOND_MAC: &str = "02:00:00:00:00:b0";

/// This is one test, because each start of the agent is slow under emulation.
#[test]
fn vlans_bonds_sctp_and_ipvs() {
    let mut site = Site::new();
    site.add_cable("eth0", true);
    // The untagged network is not the public one, so a frame with no tag, or two, goes nowhere.
    site.node.ip("address add 192.0.2.11/24 dev eth0\nroute add default via 192.0.2.1 metric 9");
    for end in [&site.outside, &site.node] {
        end.ip("link add link eth0 name vlan7 up type vlan id 7");
    }
    site.address("vlan7", "vlan7");
    site.start_agent(&[]);
    site.until_hooked("vlan7", Hook::Tc);
    assert_eq!(site.until_hooked("eth0", Hook::Tc), "the link carries VLANs");
    site.until_served(1400);

    serve_streams(&site.pod, Protocol::SCTP);
    for family in [0, 1] {
        until("SCTP is served on another port", || site.echo_stream(family, Protocol::SCTP));
    }
    works_beside_ipvs(&site);

    site.node.ip("link delete eth0");
    site.outside.ip("link add switch up type bridge");
    site.node.ip(&format!(
        "link add bond0 address {BOND_MAC} up type bond mode active-backup miimon 50"
    ));
    for member in ["eth1", "eth2"] {
        site.add_cable(member, true);
        site.outside.ip(&format!("link set {member} master switch"));
        site.node.ip(&format!("link set {member} down\nlink set {member} master bond0"));
    }
    site.address("switch", "bond0");
    site.until_served(1400);
    answers_once_with_the_bonds_mac(&site);
    translates_in_xdp(&site);
    serves_both_generators(&site);

    let open = site.lasting_connection();
    echo_on(&open, 0).unwrap();
    site.outside.ip("link set eth1 down");
    site.until_served(1400);
    echo_on(&open, 0).unwrap();
}

/// Checks that Lodestone works beside a ClusterIP that is set up as in kube-proxy's IPVS mode.
fn works_beside_ipvs(site: &Site) {
    site.node.ip("link add kube-ipvs0 type dummy\naddress add 10.96.0.10/32 dev kube-ipvs0");
    site.node.run("ipvsadm --add-service --tcp-service 10.96.0.10:80 --scheduler rr");
    site.node.run(&format!("ipvsadm --add-server --tcp-service 10.96.0.10:80 --real-server {}:{POD_PORT} --masquerading", POD[0]));
    site.node.set(&[
        ("ipv4/vs/conntrack", "1"),
        ("ipv4/conf/all/arp_ignore", "1"),
        ("ipv4/conf/all/arp_announce", "2"),
    ]);
    site.outside.ip("route add 10.96.0.10 via 203.0.113.11");
    site.until_served(1400);
    site.outside.within(|| TcpStream::connect("10.96.0.10:80")).unwrap();
}

fn answers_once_with_the_bonds_mac(site: &Site) {
    let arp = site.outside.within(|| Receiver::new(0x0806)).unwrap();
    let switch =
        site.outside.ip("link show switch").split(':').next().unwrap().parse::<u32>().unwrap();
    site.outside.ip("neighbour flush dev switch");
    site.until_served(64);
    assert!(site.outside.ip(&format!("neighbour show {}", PUBLIC[0])).contains(BOND_MAC));

    let (mut answers, mut packet) = (0, [0; 28]);
    while let Some(arrival) = arp.receive(&mut packet) {
        let is_an_answer = packet[7] == 2
            && packet[14..18] == [203, 0, 113, 128]
            && packet[24..] != packet[14..18];
        answers += u32::from(is_an_answer && arrival.link == switch);
    }
    assert_eq!(answers, 1);
}

/// Checks that XDP does the translation, with a packet socket, which sees packets after XDP and
/// before TC.
fn translates_in_xdp(site: &Site) {
    let tap = site.node.within(|| Receiver::new(libc::ETH_P_ALL as u16)).unwrap();
    until("a datagram has come back", || site.echo_datagram(0, 64));
    let (mut destinations, mut packet) = (Vec::new(), [0; 20]);
    while tap.receive(&mut packet).is_some() {
        let [.., a, b, c, d] = packet;
        destinations.push(IpAddr::from([a, b, c, d]));
    }
    assert!(destinations.contains(&ip(POD[0])) && !destinations.contains(&ip(PUBLIC[0])));
}

/// Checks the benchmarks' generators: each flow gets its echo only if its packets are well formed.
fn serves_both_generators(site: &Site) {
    const FLOWS: u16 = 4;
    for (family, by_pktgen) in [(0, true), (1, true), (0, false), (1, false)] {
        let (from, to) = (ip(CLIENT[family]), (ip(PUBLIC[family]), PORT).into());
        let (link, mac) = ("switch".into(), BOND_MAC.parse().unwrap());
        let stream = Stream { link, mac, from, to, flows: FLOWS, size: 100, rate: 100, count: 8 };
        let bind = |port| site.outside.within(|| UdpSocket::bind((from, port))).unwrap();
        let sockets: Vec<_> = (FIRST_PORT..).take(FLOWS.into()).map(bind).collect();
        let mut answered = BTreeSet::new();
        until(&format!("every flow to {to} has its echo, with pktgen: {by_pktgen}"), || {
            site.outside.within(|| match by_pktgen {
                true => assert_eq!(stream.send().unwrap(), Generator::Pktgen),
                false => stream.by_socket().unwrap(),
            });
            for (flow, socket) in sockets.iter().enumerate() {
                socket.set_nonblocking(true)?;
                answered.extend(socket.recv_from(&mut [0; 64]).ok().map(|(_, from)| (flow, from)));
            }
            anyhow::ensure!(
                answered.iter().copied().eq((0..sockets.len()).map(|flow| (flow, to))),
                "{answered:?}"
            );
            Ok(())
        });
    }
}
