//! Nodes to run packets through.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use aya::programs::tc::SchedClassifierLink;
use aya::programs::{SchedClassifier, TcAttachType};
use aya::{TestRun, TestRunOptions};
use lodestone_agent::datapath::{self, Counters, Datapath, Limits, Sweeper};
use lodestone_agent::host::packet_socket::{Arrival, Receiver, Sender};
use lodestone_agent::host::{Host, HostLink};
use lodestone_agent::programmer::{LocalState, Programmer};
use lodestone_ebpf::{DropReason, Ip, PUNT_ETHER_TYPE, Punt, Tick, Traffic};
use lodestone_proto::agent as wire;
use xtask::process::wait_until;

use crate::build::{Packet, ends_of, node_mac};
use crate::network::{PODS, UPLINK, isolate_thread, pod_link};
use crate::program_pool::Programs;

/// The last is in another subnet.
pub const NODES: u8 = 7;
pub const PROBE_KEY: [u8; 16] = *b"sixteen bytes...";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    Xdp,
    Tc,
}

/// One address family and one ingress hook, and the addresses that tests use.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub ipv6: bool,
    pub hook: Hook,
}

pub const VARIANTS: [Variant; 4] = [
    Variant { ipv6: false, hook: Hook::Xdp },
    Variant { ipv6: true, hook: Hook::Xdp },
    Variant { ipv6: false, hook: Hook::Tc },
    Variant { ipv6: true, hook: Hook::Tc },
];

impl Variant {
    fn pick(self, v4: String, v6: String) -> IpAddr {
        if self.ipv6 { v6 } else { v4 }.parse().unwrap()
    }

    /// On the public segment: 1 is the router, 10+N a node, and from 128 on are ours.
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

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// On its way: up the stack from ingress, or onto the wire from egress.
    Passed(Vec<u8>),
    /// Turned round: onto the wire from ingress, or into the node from egress.
    Turned(Vec<u8>),
    Dropped(DropReason),
}

pub struct Node {
    pub number: u8,
    hook: Hook,
    pub programs: Programs,
    attached: Vec<SchedClassifierLink>,
    pub programmer: Programmer,
    pub local: LocalState,
    /// The MTU and the packet that the agent was last given.
    pub last_errand: Option<(u16, Vec<u8>)>,
    taps: Option<(Sender, [Receiver; 2])>,
    counters: Counters,
    pub sweeper: Sweeper,
    slots: BTreeMap<Ip, u32>,
    drops: Vec<u64>,
}

/// The first address has counters for each CPU, and the others have shared ones.
pub const LIMITS: Limits =
    Limits { max_addresses: 64, max_flows: 8192, own_counter_bytes: 0, entries: Some(4096) };

impl Node {
    pub fn new(number: u8, hook: Hook) -> Self {
        Self::with_limits(number, hook, LIMITS)
    }

    pub fn with_limits(number: u8, hook: Hook, limits: Limits) -> Self {
        isolate_thread();
        Self::adopting(number, hook, Programs::with_empty_maps(limits))
    }

    /// As when the agent restarts.
    pub fn restarted(self, limits: Limits) -> Self {
        let local = self.local;
        drop(self.attached);
        Self { local, ..Self::adopting(self.number, self.hook, self.programs.resized(limits)) }
    }

    fn adopting(number: u8, hook: Hook, programs: Programs) -> Self {
        let Datapath { tables, counters, sweeper, .. } = programs.open_maps();
        let programmer = Programmer::new(format!("node{number}"), tables);
        let drops = DropReason::ALL.iter().map(|reason| counters.drops(*reason).unwrap()).collect();
        let uplink = HostLink {
            index: UPLINK,
            mac: lodestone_ebpf::Mac::new(node_mac(number)),
            up: true,
            mtu: 1500,
            gateways: ["203.0.113.1", "2001:db8:113::1"].map(|ip| ip.parse().unwrap()).into(),
            addresses: networks(number).iter().map(|network| network.parse().unwrap()).collect(),
            ..HostLink::default()
        };
        let local = LocalState {
            hooked: Host { links: [(UPLINK, uplink)].into(), ..Host::default() },
            with_xdp: (hook == Hook::Xdp).then_some(UPLINK).into_iter().collect(),
            links: PODS.map(pod_link).into(),
            ..LocalState::default()
        };
        let (slots, taps) = (BTreeMap::new(), None);
        Self {
            number,
            hook,
            programs,
            attached: Vec::new(),
            programmer,
            local,
            last_errand: None,
            taps,
            counters,
            sweeper,
            slots,
            drops,
        }
    }

    pub fn serve(&mut self, addresses: &[wire::Address]) {
        self.serve_at(addresses, datapath::now());
    }

    pub fn serve_at(&mut self, addresses: &[wire::Address], now: Tick) {
        self.programmer.accept(snapshot(addresses));
        self.program_at(now);
    }

    pub fn program(&mut self) {
        self.program_at(datapath::now());
    }

    fn program_at(&mut self, now: Tick) {
        loop {
            for (ip, programmed) in self.programmer.program(self.local.clone(), now) {
                self.slots.extend(programmed.map(|address| (ip, address.counters)));
            }
            if self.programmer.is_idle() {
                assert_eq!(self.programmer.failures().find(|(link, _)| link.is_none()), None);
                return;
            }
        }
    }

    /// Sends a frame from inside a pod through the kernel's own forwarding, since a test run cannot
    /// carry a mark from one program to the next. Returns the link that it reaches, and the packet.
    pub fn forward(&mut self, pod: u8, frame: &[u8]) -> Result<(u32, Vec<u8>), DropReason> {
        if self.taps.is_none() {
            let mut attach = |program, link: u32, side| {
                let program = datapath::classifier(&mut self.programs, program).unwrap();
                // An earlier node's stays while a child that another test is starting has its link.
                let others =
                    || SchedClassifier::query_tcx(link, side).map_or(0, |(_, all)| all.len());
                wait_until("the link is free", || Ok(others() == 0)).unwrap();
                // Older kernels need it, and it fails if the link has one.
                let _ = aya::programs::tc::qdisc_add_clsact(link);
                let id = program.attach(link, side).unwrap();
                self.attached.push(program.take_link(id).unwrap());
            };
            attach(datapath::TC_EGRESS, UPLINK, TcAttachType::Egress);
            PODS.iter().for_each(|pod| {
                attach(datapath::TC_FROM_POD, pod_link(*pod), TcAttachType::Ingress)
            });
            self.taps = Some((
                Sender::new().unwrap(),
                [0x0800, 0x86dd].map(|kind| Receiver::new(kind).unwrap()),
            ));
        }
        let taps = self.taps.take().unwrap();
        taps.0.send(pod_link(pod) + 1, frame).unwrap();
        let (mut outcome, mut buffer) = (None, [0; 2048]);
        let settled = || {
            while let Some(Arrival { link, length, .. }) =
                taps.1.iter().find_map(|tap| tap.receive(&mut buffer))
            {
                let is_the_kernels_own = buffer[0] >> 4 == 6 && buffer[24] == 0xff;
                if link % 2 == 1 && !is_the_kernels_own {
                    outcome = Some(Ok((link - 1, buffer[..length].to_vec())));
                }
            }
            outcome = outcome.take().or_else(|| self.new_drops().pop().map(Err));
            Ok(outcome.is_some())
        };
        wait_until("the packet has arrived or been dropped", settled).unwrap();
        self.taps = Some(taps);
        outcome.unwrap()
    }

    /// A frame on its way into a gateway pod.
    pub fn hand_to_gateway(&mut self, pod: u8, frame: &[u8]) -> Outcome {
        self.run_tc(datapath::TC_TO_POD, frame, [UPLINK, pod_link(pod)])
    }

    pub fn problems(&self) -> Vec<&String> {
        self.programmer.problems().values().collect()
    }

    pub fn traffic(&self, ip: IpAddr) -> Traffic {
        self.counters.traffic(self.slots[&ip.into()]).unwrap()
    }

    pub fn receive(&mut self, frame: &[u8]) -> Outcome {
        if self.hook == Hook::Tc {
            return self.run_tc(datapath::TC_INGRESS, frame, [UPLINK; 2]);
        }
        // `struct xdp_md`: data, data_end, data_meta, ingress_ifindex, and two more.
        let context = [0, frame.len() as u32, 0, UPLINK, 0, 0];
        let (verdict, out) = run(datapath::xdp(&mut self.programs).unwrap(), frame, &context);
        match verdict {
            1 => self.dropped(),
            2 if is_punted(&out) => self.handed_over(&out),
            2 => Outcome::Passed(out),
            3 => Outcome::Turned(out),
            other => panic!("XDP verdict {other}"),
        }
    }

    /// A frame from pod 2, with no mark.
    pub fn transmit(&mut self, frame: &[u8]) -> Outcome {
        self.transmit_from(pod_link(2), frame)
    }

    pub fn transmit_from(&mut self, link: u32, frame: &[u8]) -> Outcome {
        self.run_tc(datapath::TC_EGRESS, frame, [link, UPLINK])
    }

    fn run_tc(
        &mut self,
        program: &'static str,
        frame: &[u8],
        came_from_and_on: [u32; 2],
    ) -> Outcome {
        // The start of `struct __sk_buff`, as far as ingress_ifindex and ifindex.
        let mut context = [0; 11];
        context[9..].copy_from_slice(&came_from_and_on);
        let program = datapath::classifier(&mut self.programs, program).unwrap();
        match run(program, frame, &context) {
            (u32::MAX, out) => Outcome::Passed(out),
            (2, _) => self.dropped(),
            (7, out) if is_punted(&out) => self.handed_over(&out),
            (7, out) => Outcome::Turned(out),
            (other, _) => panic!("TC verdict {other}"),
        }
    }

    /// Exactly one reason's counter must have risen, by one.
    fn dropped(&mut self) -> Outcome {
        let risen = self.new_drops();
        let [reason] = risen[..] else { panic!("a drop was counted as {risen:?}") };
        Outcome::Dropped(reason)
    }

    /// The agent answers it, and counts it if it may be mended.
    fn handed_over(&mut self, frame: &[u8]) -> Outcome {
        let errand: Punt = bytemuck::pod_read_unaligned(&frame[6..12]);
        let reason = DropReason::ALL[usize::from(errand.reason)];
        assert_eq!(self.new_drops(), Vec::from_iter((!reason.is_recoverable()).then_some(reason)));
        self.last_errand = Some((errand.mtu, frame[14..].to_vec()));
        Outcome::Dropped(reason)
    }

    fn new_drops(&mut self) -> Vec<DropReason> {
        let mut risen = Vec::new();
        for (reason, before) in DropReason::ALL.iter().zip(&mut self.drops) {
            let now = self.counters.drops(*reason).unwrap();
            risen.extend((std::mem::replace(before, now)..now).map(|_| *reason));
        }
        risen
    }
}

fn is_punted(frame: &[u8]) -> bool {
    frame[12..14] == PUNT_ETHER_TYPE.to_be_bytes()
}

fn networks(node: u8) -> [String; 2] {
    if node == NODES {
        return ["192.0.2.17/24", "2001:db8:2::17/64"].map(String::from);
    }
    [format!("203.0.113.{}/24", 10 + node), format!("2001:db8:113::{}/64", 10 + node)]
}

/// IPv4, then IPv6.
pub fn node_addresses(node: u8) -> [IpAddr; 2] {
    networks(node).map(|network| network.split('/').next().unwrap().parse().unwrap())
}

pub fn snapshot(addresses: &[wire::Address]) -> wire::Update {
    let node = |node| {
        let mac = lodestone_ebpf::Mac::new(node_mac(node)).to_string();
        let link = wire::Link { mac, addresses: networks(node).into(), ..Default::default() };
        let addresses = node_addresses(node).map(|ip| ip.to_string()).into();
        wire::Node {
            name: format!("node{node}"),
            links: vec![link],
            addresses,
            ..Default::default()
        }
    };
    wire::Update {
        snapshot: true,
        nodes: (1..=NODES).map(node).collect(),
        addresses: addresses.to_vec(),
        internal_networks: ["10.244.0.0/16", "fd00:244::/32"].map(String::from).into(),
        probe_key: PROBE_KEY.into(),
        ..Default::default()
    }
}

fn run<P>(program: &mut P, frame: &[u8], context: &[u32]) -> (u32, Vec<u8>)
where
    P: for<'a> TestRun<Opts<'a> = TestRunOptions<'a>, Result = aya::TestRunResult>,
{
    let context: Vec<u8> = context.iter().flat_map(|word| word.to_ne_bytes()).collect();
    let mut out = vec![0; frame.len() + 256];
    let options = TestRunOptions {
        data_in: Some(frame),
        data_out: Some(&mut out),
        ctx_in: Some(&context),
        ..TestRunOptions::default()
    };
    let result = program.test_run(options).unwrap();
    out.truncate(result.data_size_out as usize);
    (result.return_value, out)
}

/// Where a packet ended up on a segment of several nodes.
#[derive(Debug, PartialEq)]
pub struct Delivery {
    pub node: u8,
    pub pod: SocketAddr,
    /// How many times a node sent it on.
    pub hops: usize,
}

/// Hands `packet` from node to node by MAC, until one takes it in or drops it.
pub fn carry(nodes: &mut [Node], packet: &Packet) -> Result<Delivery, DropReason> {
    carry_past(nodes, None, packet)
}

/// The same, where the node `bare` has no programs, and routes IPv4 back to where it entered.
pub fn carry_past(
    nodes: &mut [Node],
    bare: Option<u8>,
    packet: &Packet,
) -> Result<Delivery, DropReason> {
    let mut frame = packet.bytes();
    let entrance = frame[..6].to_vec();
    for hops in 0..1000 {
        if bare.is_some_and(|bare| frame[..6] == node_mac(bare)) {
            frame.copy_within(..6, 6);
            frame[..6].copy_from_slice(&entrance);
            let (mut header, _) = etherparse::Ipv4Header::from_slice(&frame[14..]).unwrap();
            header.time_to_live = header.time_to_live.saturating_sub(1);
            header.write(&mut &mut frame[14..]).unwrap();
        }
        let node = nodes.iter_mut().find(|node| frame[..6] == node_mac(node.number)).unwrap();
        match node.receive(&frame) {
            Outcome::Passed(out) => {
                return Ok(Delivery { node: node.number, pod: ends_of(&out).1, hops });
            }
            Outcome::Turned(out) => frame = out,
            Outcome::Dropped(reason) => return Err(reason),
        }
    }
    panic!("{packet:?} is going round in circles");
}
