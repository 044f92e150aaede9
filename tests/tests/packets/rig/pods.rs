//! A node with local pods, for tests of outbound identities.

use std::net::{IpAddr, SocketAddr};

use lodestone_agent::Sandbox;
use lodestone_agent::datapath::Limits;
use lodestone_cni::Attachment;
use lodestone_ebpf::DropReason as Why;
use lodestone_proto::agent::{self as wire, pod::Mode};

use super::{LIMITS, Node, VARIANTS, Variant, snapshot};
use crate::build::{Body, Packet, packet, tcp, udp};
use crate::network::{PODS, UPLINK, pod_link};

/// node1 with the pods 2, 3 and 4, and a host outside for them to reach.
pub struct NodeWithPods {
    pub v: Variant,
    pub node: Node,
    pub remote: SocketAddr,
}

pub fn in_each_variant(test: impl Fn(NodeWithPods)) {
    VARIANTS.into_iter().for_each(|v| test(NodeWithPods::new(v)));
}

pub fn identity(pod: u8, mode: Mode, leaves_as: &[IpAddr]) -> wire::Pod {
    let leaves_as = leaves_as.iter().map(ToString::to_string).collect();
    wire::Pod {
        uid: format!("pod{pod}"),
        node: "node1".into(),
        mode: mode.into(),
        leaves_as,
        ..Default::default()
    }
}

impl NodeWithPods {
    pub fn new(v: Variant) -> Self {
        Self::with_limits(v, LIMITS)
    }

    pub fn with_limits(v: Variant, limits: Limits) -> Self {
        let mut node = Node::with_limits(1, v.hook, limits);
        for pod in PODS {
            let (name, link) = (format!("pod{pod}"), pod_link(pod));
            let addresses = [false, true].map(|ipv6| Variant { ipv6, ..v }.pod(1, pod).ip()).into();
            let (namespace, uid, host_links) = ("tenant".into(), name.clone(), vec![name.clone()]);
            let pod = Attachment { namespace, name: name.clone(), uid, addresses, host_links };
            node.local
                .sandboxes
                .insert(link, Sandbox { pod, has_other_programs: false, routed_on: link });
        }
        Self { v, node, remote: v.client(443) }
    }

    pub fn pod(&self, pod: u8) -> SocketAddr {
        self.v.pod(1, pod)
    }

    fn bare(&self, host: u8) -> wire::Address {
        wire::Address { ports: vec![], ..self.v.service((self.v.public(host), 80).into(), 1, &[]) }
    }

    pub fn one_to_one(&self, host: u8, node: u8, pod: u8) -> wire::Address {
        let pod = wire::OneToOnePod { uid: format!("pod{pod}"), node: format!("node{node}") };
        wire::Address { pod: Some(pod), ..self.bare(host) }
    }

    /// A shared address, on which node1 has the ports from 25,600 and node2 those from 51,200.
    pub fn shared(&self, host: u8) -> wire::Address {
        let grant = |node: &str, block| wire::PortGrant { node: node.into(), blocks: vec![block] };
        wire::Address { grants: vec![grant("node1", 100), grant("node2", 200)], ..self.bare(host) }
    }

    pub fn set(&mut self, addresses: &[wire::Address], pods: Vec<wire::Pod>) {
        self.node.programmer.accept(wire::Update { pods, ..snapshot(addresses) });
        self.node.program();
        self.node.follow_narrowings();
    }

    pub fn send(&mut self, pod: u8, packet: &Packet) -> Result<(u32, Vec<u8>), Why> {
        self.node.forward(pod, &packet.bytes())
    }

    #[track_caller]
    pub fn leaves_as(&mut self, pod: u8, sent: Packet, expected: Packet) {
        assert_eq!(self.send(pod, &sent), Ok((UPLINK, expected.ttl(59).network())), "{:?}", self.v);
    }

    /// Asserts that the packet leaves from `public` and a port of node1's block, and returns that
    /// source.
    #[track_caller]
    pub fn leaves_on_our_block(&mut self, pod: u8, sent: &Packet, public: IpAddr) -> SocketAddr {
        let (link, left) = self.send(pod, sent).unwrap();
        let echo_id = if matches!(sent.body, Body::Echo { .. }) { 4 } else { 0 };
        let at = if self.v.ipv6 { 40 } else { 20 } + echo_id;
        let source = SocketAddr::new(public, u16::from_be_bytes([left[at], left[at + 1]]));
        assert_eq!(left[at], 100, "{source} is not in our block");
        assert_eq!((link, left), (UPLINK, sent.clone().src(source).ttl(59).network()));
        source
    }
}

pub fn reply_to(packet: &Packet) -> Packet {
    let body = match packet.body {
        Body::Echo { .. } => Body::Echo { reply: true },
        Body::Tcp { sequence, acknowledged, .. } => {
            Body::Tcp { flags: "S.", sequence, acknowledged }
        }
        ref other => other.clone(),
    };
    Packet { src: packet.dst, dst: packet.src, body, ..packet.clone() }
}

pub fn with_ports(src: SocketAddr, dst: SocketAddr) -> [Packet; 3] {
    [tcp(src, dst, "S"), udp(src, dst), packet(src, dst, Body::Echo { reply: false })]
}
