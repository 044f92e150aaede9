//! Many failure detectors on a simulated segment that loses, delays and partitions frames.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use lodestone_proto::agent::{L2, Standby};

use super::{Action, FailureDetector, Incarnations, ProbedSegment, Timers};
use crate::succession;

const LINK: u32 = 1;
/// The simulation's clock counts milliseconds.
const SECOND: u64 = 1000;
const INTERVAL: u64 = Timers::DEFAULT.interval.as_millis() as u64;

enum Message {
    Probe(usize),
    Answer(usize),
    GatewayAnswer,
    /// The gossip, and all that its sender knows.
    Gossip(Vec<(usize, u64)>, Incarnations<usize>),
}

struct Network {
    random: Rng,
    detectors: Vec<FailureDetector<usize>>,
    /// The partition that each node is in. The gateway is in partition 0, unless it is on all
    /// sides.
    sides: Vec<u8>,
    gateway_on_all_sides: bool,
    /// A paused agent's programs still answer.
    paused: Vec<bool>,
    loss_percent: u8,
    max_delay: u64,
    now: u64,
    /// When each node's round ends.
    due: Vec<Duration>,
    in_flight: Vec<(u64, usize, Message)>,
    sent: Vec<usize>,
}

impl Network {
    fn new(size: usize, has_gateway: bool, seed: u64) -> Self {
        Self::with_timers(size, has_gateway, Timers::DEFAULT, seed)
    }

    fn with_timers(size: usize, has_gateway: bool, timers: Timers, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let detector = |node| {
            let mut detector = FailureDetector::new(node, timers, seed + node as u64);
            let peers = (0..size).filter(|peer| *peer != node).collect();
            let segments =
                BTreeMap::from([(LINK, ProbedSegment { peers, has_gateway, is_routed: false })]);
            detector.configure(&(0..size).map(|node| (node, 0)).collect(), &segments);
            detector
        };
        let mut network = Self {
            due: (0..size).map(|_| timers.interval.mul_f64(random.f64())).collect(),
            random,
            detectors: (0..size).map(detector).collect(),
            sides: vec![0; size],
            gateway_on_all_sides: false,
            paused: vec![false; size],
            loss_percent: 0,
            max_delay: 0,
            now: 0,
            in_flight: Vec::new(),
            sent: vec![0; size],
        };
        network.run(3 * timers.interval.as_millis() as u64);
        network
    }

    fn post(&mut self, reaches: bool, to: usize, message: Message) {
        if reaches && self.random.u8(..100) >= self.loss_percent {
            self.in_flight.push((self.now + self.random.u64(..=self.max_delay), to, message));
        }
    }

    fn send(&mut self, from: usize, to: usize, message: Message) {
        self.post(self.sides[from] == self.sides[to], to, message);
    }

    fn run(&mut self, millis: u64) {
        let size = self.detectors.len();
        for _ in 0..millis {
            self.now += 1;
            let now = Duration::from_millis(self.now);
            for from in 0..size {
                if self.paused[from] || now < self.due[from] {
                    continue;
                }
                let actions = self.detectors[from].next_round();
                self.due[from] = now + self.detectors[from].round();
                self.sent[from] += actions.len();
                for action in actions {
                    match action {
                        Action::Probe { node, .. } => self.send(from, node, Message::Probe(from)),
                        Action::ProbeGateway { .. } => {
                            let reaches = self.gateway_on_all_sides || self.sides[from] == 0;
                            self.post(reaches, from, Message::GatewayAnswer);
                        }
                        Action::Gossip { node, incarnations, .. } => {
                            let known = self.detectors[from].incarnations().clone();
                            for to in
                                (0..size).filter(|to| *to != from && node.is_none_or(|n| n == *to))
                            {
                                self.send(
                                    from,
                                    to,
                                    Message::Gossip(incarnations.clone(), known.clone()),
                                );
                            }
                        }
                    }
                }
            }
            // Deliver twice, so that a probe with no delay is answered at once.
            (0..2).for_each(|_| self.deliver());
        }
    }

    fn deliver(&mut self) {
        let due: Vec<_> = self.in_flight.extract_if(.., |(due, ..)| *due <= self.now).collect();
        for (_, to, message) in due {
            match message {
                Message::Probe(from) => self.send(to, from, Message::Answer(to)),
                Message::Answer(from) => self.detectors[to].on_answer(LINK, from),
                Message::GatewayAnswer => self.detectors[to].on_gateway_answer(LINK),
                Message::Gossip(incarnations, known) => {
                    self.detectors[to].on_gossip(&incarnations, |own| *own == known)
                }
            }
        }
    }

    /// The nodes that would answer for an address whose candidates are the first four.
    fn answering(&self) -> Vec<usize> {
        let standbys = (1..self.detectors.len().min(4))
            .map(|node| Standby { node: node.to_string(), incarnation: 0 });
        let l2 = L2 { holder: "0".into(), standbys: standbys.collect(), ..L2::default() };
        let answers = |node: &usize| {
            let detector = &self.detectors[*node];
            let holder =
                succession::holder(&l2, |name| detector.incarnations()[&name.parse().unwrap()]);
            holder == Some(&node.to_string()) && !detector.is_isolated()
        };
        (0..self.detectors.len()).filter(answers).collect()
    }

    /// Runs the network, and asserts after every few milliseconds that only `holder` answers.
    #[track_caller]
    fn run_with_only(&mut self, holder: usize, millis: u64) {
        for _ in 0..millis.div_ceil(5) {
            self.run(5);
            assert_eq!(self.answering(), [holder], "after {} ms", self.now);
        }
    }

    fn is_lost(&self, node: usize, seen_by: usize) -> bool {
        succession::is_lost(self.detectors[seen_by].incarnations()[&node])
    }
}

#[test]
fn a_standby_takes_over_within_three_intervals_and_the_holder_takes_nothing_back() {
    for (size, has_gateway) in [(2, true), (3, true), (3, false), (40, true), (40, false)] {
        let mut network = Network::new(size, has_gateway, 1);
        network.sides[0] = 1;
        network.run(3 * INTERVAL);
        assert!(network.answering().contains(&1), "{size} nodes");
        if has_gateway {
            network.run(SECOND / 4);
            network.run_with_only(1, SECOND);
        }
        network.sides[0] = 0;
        network.run(if has_gateway { 0 } else { SECOND / 4 });
        network.run_with_only(1, 5 * SECOND);
        assert!(!network.is_lost(0, 1));
    }
}

#[test]
fn the_time_to_take_over_follows_the_interval() {
    for timers in [Timers::FASTEST, Timers::DEFAULT, Timers::SLOWEST] {
        let interval = timers.interval.as_millis() as u64;
        for seed in 0..10 {
            let mut network = Network::with_timers(2 + seed as usize % 3, true, timers, seed);
            network.sides[0] = 1;
            network.run(interval);
            assert_eq!(network.answering(), [0], "{timers:?}");
            network.run(2 * interval);
            assert!(network.answering().contains(&1), "{timers:?}");
            network.run(2 * SECOND);
            network.sides[0] = 0;
            network.run_with_only(1, 3 * SECOND);
            assert!(!network.is_lost(0, 1), "{timers:?}");
        }
    }
}

#[test]
fn the_next_standby_takes_over_when_the_first_goes_too() {
    let mut network = Network::new(8, true, 1);
    network.sides[..2].copy_from_slice(&[1, 2]);
    network.run(SECOND);
    assert_eq!(network.answering(), [2]);
}

#[test]
fn standbys_that_are_cut_off_take_nothing() {
    for cut_off in [&[1][..], &[1, 2]] {
        let mut network = Network::new(4, true, 1);
        cut_off.iter().for_each(|node| network.sides[*node] = 1);
        network.run_with_only(0, 3 * SECOND);
        network.sides.fill(0);
        network.run_with_only(0, 3 * SECOND);
    }
}

#[test]
fn an_outage_of_the_whole_switch_moves_nothing() {
    let mut network = Network::new(4, true, 1);
    network.sides = vec![1, 2, 3, 4];
    network.run(2 * SECOND);
    // The ports come back one by one.
    for node in [2, 1, 3, 0] {
        network.sides[node] = 0;
        network.run(SECOND / 10);
    }
    network.run(SECOND / 2);
    network.run_with_only(0, 3 * SECOND);
}

#[test]
fn paused_agents_and_links_that_are_lossy_or_slow_move_nothing() {
    for (loss_percent, max_delay) in [(3, 0), (0, INTERVAL / 2), (1, INTERVAL / 4)] {
        let mut network = Network::new(5, true, 1);
        (network.loss_percent, network.max_delay) = (loss_percent, max_delay);
        for _ in 0..60 {
            network.paused = (0..5).map(|_| network.random.bool()).collect();
            network.run_with_only(0, SECOND);
        }
    }
}

#[test]
fn a_segment_that_filters_probes_moves_nothing() {
    let mut network = Network::new(3, true, 1);
    network.detectors.iter_mut().for_each(FailureDetector::forget_answers);
    (network.sides, network.gateway_on_all_sides) = (vec![1, 2, 3], true);
    network.run_with_only(0, 5 * SECOND);
    assert_eq!(network.detectors[1].unheard(), [0, 2].into());
    network.sides = vec![0; 3];
    network.run_with_only(0, 3 * INTERVAL);
    assert!(network.detectors.iter().all(|detector| detector.unheard().is_empty()));
}

#[test]
fn a_flapping_node_waits_longer_each_time() {
    let mut network = Network::new(3, true, 1);
    let waits = [(); 5].map(|()| {
        network.sides[0] = 1;
        network.run(SECOND / 2);
        network.sides[0] = 0;
        let healed = network.now;
        while network.is_lost(0, 1) {
            network.run(1);
        }
        network.now - healed
    });
    assert!(waits.is_sorted() && waits[0] < SECOND && waits[4] >= 8 * SECOND, "{waits:?}");
}

#[test]
fn a_nodes_traffic_does_not_grow_with_the_cluster() {
    for size in [4, 100] {
        let mut network = Network::new(size, true, 1);
        network.sides[0] = 1;
        network.run(SECOND);
        network.sent.fill(0);
        network.run(SECOND);
        assert!(
            network.sent[1..].iter().all(|sent| *sent <= (4 * SECOND / INTERVAL) as usize),
            "{:?}",
            network.sent
        );
    }
}

#[test]
fn any_run_of_faults_settles_on_one_holder_with_every_node_back() {
    for seed in 0..40 {
        let mut random = Rng::with_seed(seed);
        let size = random.usize(2..8);
        let mut network = Network::new(size, random.u8(..4) > 0, seed);
        for _ in 0..12 {
            network.sides = (0..size).map(|_| random.u8(..5).saturating_sub(2)).collect();
            network.paused = (0..size).map(|_| random.u8(..8) == 0).collect();
            network.gateway_on_all_sides = random.bool();
            (network.loss_percent, network.max_delay) =
                (random.u8(..60), random.u64(..4 * INTERVAL));
            network.run(random.u64(1..2 * SECOND));
        }
        network.sides.fill(0);
        network.paused.fill(false);
        (network.loss_percent, network.max_delay) = (0, 0);
        network.run(2 * SECOND);
        assert_eq!(network.answering().len(), 1, "seed {seed}, soon after");

        network.run(35 * SECOND);
        assert!((0..size).all(|node| !network.is_lost(node, 0)), "seed {seed}");
        let holder = network.answering()[0];
        network.run_with_only(holder, 2 * SECOND);
    }
}
