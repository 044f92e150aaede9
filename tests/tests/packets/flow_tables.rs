//! What is established, what is evicted, and what expires.

use std::net::SocketAddr;

use lodestone_agent::datapath::{self, Limits};
use lodestone_ebpf::Flow;
use lodestone_proto::agent as wire;

use crate::build::{Body, Packet, ends_of, packet, tcp, udp};
use crate::rig::{LIMITS, Node, Outcome, VARIANTS, Variant};

pub struct ServiceNode {
    pub v: Variant,
    pub node: Node,
    pub frontend: SocketAddr,
}

impl ServiceNode {
    pub fn new(v: Variant, limits: Limits) -> Self {
        let (mut node, frontend) =
            (Node::with_limits(1, v.hook, limits), (v.public(128), 80).into());
        node.serve(&[v.service(frontend, 1, &[(1, 2, true)])]);
        Self { v, node, frontend }
    }

    pub fn client_sends(&mut self, port: u16, flags: &'static str) {
        let request = tcp(self.v.client(port), self.frontend, flags);
        let delivered = request.clone().dst(self.v.pod(1, 2));
        assert_eq!(self.node.receive(&request.bytes()), Outcome::Passed(delivered.bytes()));
    }

    /// Sends a segment from the pod, and returns whether it left from the public address.
    pub fn pod_sends(&mut self, port: u16, flags: &'static str) -> bool {
        let reply = tcp(self.v.pod(1, 2), self.v.client(port), flags).outbound();
        matches!(self.node.transmit(&reply.bytes()), Outcome::Passed(out) if ends_of(&out).0 == self.frontend)
    }

    pub fn connect(&mut self, port: u16) {
        self.client_sends(port, "S");
        assert!(self.pod_sends(port, "S."));
        self.client_sends(port, ".");
    }

    pub fn established_in(&mut self, seconds: u32) -> u32 {
        self.node.sweeper.sweep(datapath::now().after(seconds)).unwrap()
    }
}

#[test]
fn a_connection_is_established_by_its_handshake() {
    for v in VARIANTS {
        let mut server = ServiceNode::new(v, LIMITS);
        server.client_sends(1, "S");
        server.client_sends(1, ".");
        assert!(server.pod_sends(1, "S."));
        let guess = Body::Tcp { flags: ".", sequence: 1, acknowledged: 99 };
        server.node.receive(&Packet { body: guess, ..udp(v.client(1), server.frontend) }.bytes());
        assert_eq!(server.established_in(0), 0, "a forged client cannot finish the handshake");

        server.client_sends(1, ".");
        server.connect(2);
        assert_eq!(server.established_in(0), 2);
    }
}

#[test]
fn a_syn_flood_evicts_neither_connections_nor_another_tenants_handshakes() {
    let v = VARIANTS[0];
    let mut server = ServiceNode::new(v, LIMITS);
    let (other, others_pod) = ((v.public(129), 80).into(), v.pod(1, 3));
    server.node.serve(&[
        v.service(server.frontend, 1, &[(1, 2, true)]),
        v.service(other, 1, &[(1, 3, true)]),
    ]);
    (1..=100).for_each(|port| server.connect(port));
    server.node.receive(&tcp(v.client(1), other, "S").bytes());

    for port in 1000..11_000 {
        server.client_sends(port, "S");
        assert!(server.pod_sends(port, "S."));
    }
    assert!(
        (1200..1600).any(|port| !server.pod_sends(port, "S.")),
        "the flood evicted its own start"
    );
    assert!((1..=100).all(|port| server.pod_sends(port, ".")));
    let answer = tcp(others_pod, v.client(1), "S.").outbound();
    assert_eq!(server.node.transmit(&answer.bytes()), Outcome::Passed(answer.src(other).bytes()));
}

#[test]
fn no_address_or_namespace_can_fill_the_table_and_further_connections_are_served() {
    let mut server = ServiceNode::new(VARIANTS[0], Limits { max_flows: 90, ..LIMITS });
    (1..=200).for_each(|port| server.connect(port));
    assert_eq!(server.established_in(0), 80);
    assert!((1..=200).all(|port| server.pod_sends(port, ".")));

    let reset = Body::Tcp { flags: "R", sequence: 5_000_001, acknowledged: 0 };
    server.node.receive(&packet(server.v.client(1), server.frontend, reset).bytes());
    assert_eq!(server.established_in(0), 79);
    server.client_sends(200, ".");
    assert_eq!(server.established_in(0), 80, "the room went to a connection that waited");

    for (host, claim, established) in
        [(129, "tenant/more", 84), (130, "tenant/most", 84), (131, "other/web", 89)]
    {
        server.frontend.set_ip(server.v.public(host));
        let service = server.v.service(server.frontend, 1, &[(1, 2, true)]);
        let addresses = vec![wire::Address { claim: claim.into(), ..service }];
        server.node.programmer.accept(wire::Update { addresses, ..Default::default() });
        server.node.program();
        (0..5).for_each(|number| server.connect(10 * u16::from(host) + number));
        assert_eq!(server.established_in(0), established, "with {claim}");
    }
}

#[test]
fn idle_flows_expire() {
    let v = VARIANTS[0];
    let mut server = ServiceNode::new(v, LIMITS);
    server.connect(1);
    let request = udp(v.client(1), server.frontend).bytes();
    server.node.receive(&request);
    server.node.transmit(&udp(v.pod(1, 2), v.client(1)).outbound().bytes());
    server.node.receive(&request);
    assert_eq!(server.established_in(Flow::UDP_IDLE_SECONDS / 2), 2);
    assert_eq!(server.established_in(Flow::UDP_IDLE_SECONDS + 1), 1);
    assert_eq!(server.established_in(Flow::TCP_IDLE_SECONDS + 1), 0);
}

#[test]
fn a_sweep_of_many_batches_meets_each_flow_once_though_it_removes_them() {
    let mut server = ServiceNode::new(VARIANTS[0], LIMITS);
    (1..=1500).for_each(|port| server.connect(port));
    assert_eq!(server.established_in(0), 1500);
    assert_eq!(server.established_in(Flow::TCP_IDLE_SECONDS + 1), 0);
    assert_eq!(server.established_in(0), 0);
}
