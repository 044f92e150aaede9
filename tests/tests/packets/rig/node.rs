//! One node: the real programs, with maps that the agent's own code writes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use aya::programs::tc::SchedClassifierLink;
use aya::programs::{SchedClassifier, TcAttachType};
use aya::{TestRun, TestRunOptions};
use lodestone_agent::datapath::{self, Counters, Datapath, Limits, Sweeper};
use lodestone_agent::host::packet_socket::{Arrival, Receiver, Sender};
use lodestone_agent::host::{Host, HostLink};
use lodestone_agent::programmer::{LocalState, Programmer};
use lodestone_ebpf::{DropReason, Ip, PUNT_ETHER_TYPE, Punt, Tick, Traffic};
use lodestone_proto::agent as wire;
use lodestone_tests::routers::IngressHook;
use xtask::process::wait_until;

use super::snapshot::{networks, snapshot};
use crate::build::node_mac;
use crate::network::{PODS, UPLINK, isolate_thread, pod_link};
use crate::program_pool::Programs;

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// Passed on: up the stack from ingress, or onto the wire from egress.
    Passed(Vec<u8>),
    /// Sent back: onto the wire from ingress, or into the node from egress.
    Turned(Vec<u8>),
    Dropped(DropReason),
}

pub struct Node {
    pub number: u8,
    hook: IngressHook,
    pub programs: Programs,
    attached: Vec<SchedClassifierLink>,
    pub programmer: Programmer,
    pub local: LocalState,
    /// The MTU and the packet of the last punt to the agent.
    pub last_punt: Option<(u16, Vec<u8>)>,
    taps: Option<(Sender, [Receiver; 2])>,
    counters: Counters,
    pub sweeper: Sweeper,
    slots: BTreeMap<Ip, u32>,
    drops: Vec<u64>,
}

/// With these limits, the first address has per-CPU counters and the others have shared ones.
pub const LIMITS: Limits =
    Limits { max_addresses: 64, max_flows: 8192, own_counter_bytes: 0, entries: Some(4096) };

impl Node {
    pub fn new(number: u8, hook: IngressHook) -> Self {
        Self::with_limits(number, hook, LIMITS)
    }

    pub fn with_limits(number: u8, hook: IngressHook, limits: Limits) -> Self {
        isolate_thread();
        Self::adopting(number, hook, Programs::with_empty_maps(limits))
    }

    /// Replaces the agent's state and keeps the maps, as a restart does.
    pub fn restarted(self, limits: Limits) -> Self {
        let local = self.local;
        drop(self.attached);
        Self { local, ..Self::adopting(self.number, self.hook, self.programs.resized(limits)) }
    }

    fn adopting(number: u8, hook: IngressHook, programs: Programs) -> Self {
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
            with_xdp: (hook == IngressHook::Xdp).then_some(UPLINK).into_iter().collect(),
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
            last_punt: None,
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

    /// Goes on as the agent does once netfilter has let go of the destinations that pods have lost.
    pub fn follow_narrowings(&mut self) {
        self.programmer.set_narrowings_followed(self.programmer.narrowings_revision());
        self.program();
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
                // An earlier node's program stays attached while a child process that another test
                // is starting has inherited its link.
                let others =
                    || SchedClassifier::query_tcx(link, side).map_or(0, |(_, all)| all.len());
                wait_until("the link is free", || Ok(others() == 0)).unwrap();
                // Older kernels need the qdisc. Adding it fails harmlessly if it exists.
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

    /// Runs a frame through the program on the way into a gateway pod.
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
        if self.hook == IngressHook::Tc {
            return self.run_tc(datapath::TC_INGRESS, frame, [UPLINK; 2]);
        }
        // `struct xdp_md`: data, data_end, data_meta, ingress_ifindex, and two more.
        let context = [0, frame.len() as u32, 0, UPLINK, 0, 0];
        let (verdict, out) = run(datapath::xdp(&mut self.programs).unwrap(), frame, &context);
        match verdict {
            1 => self.dropped(),
            2 if is_punted(&out) => self.punted(&out),
            2 => Outcome::Passed(out),
            3 => Outcome::Turned(out),
            other => panic!("XDP verdict {other}"),
        }
    }

    /// Runs a frame from pod 2, without a mark, through the uplink's egress program.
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
            (7, out) if is_punted(&out) => self.punted(&out),
            (7, out) => Outcome::Turned(out),
            (other, _) => panic!("TC verdict {other}"),
        }
    }

    /// Returns the drop that just happened. Exactly one reason's counter must have risen, by one.
    fn dropped(&mut self) -> Outcome {
        let risen = self.new_drops();
        let [reason] = risen[..] else { panic!("a drop was counted as {risen:?}") };
        Outcome::Dropped(reason)
    }

    /// Records a punted packet. The programs count it as dropped unless the agent may recover it.
    fn punted(&mut self, frame: &[u8]) -> Outcome {
        let punt: Punt = bytemuck::pod_read_unaligned(&frame[6..12]);
        let reason = DropReason::ALL[usize::from(punt.reason)];
        assert_eq!(self.new_drops(), Vec::from_iter((!reason.is_recoverable()).then_some(reason)));
        self.last_punt = Some((punt.mtu, frame[14..].to_vec()));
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
