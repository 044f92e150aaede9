//! Many failure detectors on a simulated segment that loses, delays and partitions frames.

use std::collections::BTreeMap;

use fastrand::Rng;
use lodestone_proto::agent::{L2, Standby};

use super::{Action, FailureDetector, Incarnations, ProbedSegment, ROUNDS_PER_SECOND as SECOND};
use crate::succession;

const LINK: u32 = 1;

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
    round: u64,
    in_flight: Vec<(u64, usize, Message)>,
    sent: Vec<usize>,
}

impl Network {
    fn new(size: usize, has_gateway: bool, seed: u64) -> Self {
        let detector = |node| {
            let mut detector = FailureDetector::new(node, seed + node as u64);
            let peers = (0..size).filter(|peer| *peer != node).collect();
            let segments =
                BTreeMap::from([(LINK, ProbedSegment { peers, has_gateway, is_routed: false })]);
            detector.configure(&(0..size).map(|node| (node, 0)).collect(), &segments);
            detector
        };
        let mut network = Self {
            random: Rng::with_seed(seed),
            detectors: (0..size).map(detector).collect(),
            sides: vec![0; size],
            gateway_on_all_sides: false,
            paused: vec![false; size],
            loss_percent: 0,
            max_delay: 0,
            round: 0,
            in_flight: Vec::new(),
            sent: vec![0; size],
        };
        network.run(3);
        network
    }

    fn post(&mut self, reaches: bool, to: usize, message: Message) {
        if reaches && self.random.u8(..100) >= self.loss_percent {
            self.in_flight.push((self.round + self.random.u64(..=self.max_delay), to, message));
        }
    }

    fn send(&mut self, from: usize, to: usize, message: Message) {
        self.post(self.sides[from] == self.sides[to], to, message);
    }

    fn run(&mut self, rounds: u64) {
        let size = self.detectors.len();
        for _ in 0..rounds {
            self.round += 1;
            for from in 0..size {
                let actions =
                    if self.paused[from] { Vec::new() } else { self.detectors[from].next_round() };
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
            // Deliver twice, so that a probe with no delay is answered within its round.
            (0..2).for_each(|_| self.deliver());
        }
    }

    fn deliver(&mut self) {
        let due: Vec<_> = self.in_flight.extract_if(.., |(due, ..)| *due <= self.round).collect();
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

    /// Runs the network, and asserts after every round that only `holder` answers.
    #[track_caller]
    fn run_with_only(&mut self, holder: usize, rounds: u64) {
        for _ in 0..rounds {
            self.run(1);
            assert_eq!(self.answering(), [holder], "in round {}", self.round);
        }
    }

    fn is_lost(&self, node: usize, seen_by: usize) -> bool {
        succession::is_lost(self.detectors[seen_by].incarnations()[&node])
    }
}

#[test]
fn a_standby_takes_over_in_four_rounds_and_the_holder_takes_nothing_back() {
    for (size, has_gateway) in [(2, true), (3, true), (3, false), (40, true), (40, false)] {
        let mut network = Network::new(size, has_gateway, 1);
        network.sides[0] = 1;
        network.run(4);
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
    for (loss_percent, max_delay) in [(3, 0), (0, 1)] {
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
    network.run_with_only(0, 3);
    assert!(network.detectors.iter().all(|detector| detector.unheard().is_empty()));
}

#[test]
fn a_flapping_node_waits_longer_each_time() {
    let mut network = Network::new(3, true, 1);
    let waits = [(); 5].map(|()| {
        network.sides[0] = 1;
        network.run(SECOND / 2);
        network.sides[0] = 0;
        let healed = network.round;
        while network.is_lost(0, 1) {
            network.run(1);
        }
        network.round - healed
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
            network.sent[1..].iter().all(|sent| *sent <= 4 * SECOND as usize),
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
            (network.loss_percent, network.max_delay) = (random.u8(..60), random.u64(..4));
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
