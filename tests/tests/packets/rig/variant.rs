//! The combinations of address family and ingress hook that each test runs in.

use std::net::{IpAddr, SocketAddr};

use lodestone_proto::agent as wire;
use lodestone_tests::routers::IngressHook;

/// One address family and one ingress hook, and the addresses that tests use.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub ipv6: bool,
    pub hook: IngressHook,
}

pub const VARIANTS: [Variant; 4] = [
    Variant { ipv6: false, hook: IngressHook::Xdp },
    Variant { ipv6: true, hook: IngressHook::Xdp },
    Variant { ipv6: false, hook: IngressHook::Tc },
    Variant { ipv6: true, hook: IngressHook::Tc },
];

impl Variant {
    fn pick(self, v4: String, v6: String) -> IpAddr {
        if self.ipv6 { v6 } else { v4 }.parse().unwrap()
    }

    /// An address on the public segment: 1 is the router, 10+N is node N, and public addresses
    /// start at 128.
    pub fn public(self, host: u8) -> IpAddr {
        self.pick(format!("203.0.113.{host}"), format!("2001:db8:113::{host}"))
    }

    pub fn client(self, port: u16) -> SocketAddr {
        (self.pick("198.51.100.2".into(), "2001:db8:100::2".into()), port).into()
    }

    pub fn pod(self, node: u8, pod: u8) -> SocketAddr {
        (self.pick(format!("10.244.{node}.{pod}"), format!("fd00:244:{node}::{pod}")), 8080).into()
    }

    /// Serves TCP and UDP at `frontend`. Each pod is a node, a number and whether it is ready.
    pub fn service(
        self,
        frontend: SocketAddr,
        holder: u8,
        pods: &[(u8, u8, bool)],
    ) -> wire::Address {
        let endpoint = |&(node, pod, ready): &(u8, u8, bool)| {
            let pod = self.pod(node, pod);
            let node = format!("node{node}");
            wire::Endpoint {
                ip: pod.ip().to_string(),
                port: pod.port().into(),
                node,
                ready,
                ..Default::default()
            }
        };
        let port = |protocol: wire::Protocol| wire::Port {
            protocol: protocol.into(),
            port: frontend.port().into(),
            endpoints: pods.iter().map(endpoint).collect(),
            ..Default::default()
        };
        wire::Address {
            ip: frontend.ip().to_string(),
            claim: "tenant/web".into(),
            ports: [wire::Protocol::Tcp, wire::Protocol::Udp, wire::Protocol::Sctp]
                .map(port)
                .into(),
            l2: Some(wire::L2 { holder: format!("node{holder}"), ..Default::default() }),
            ..Default::default()
        }
    }
}
