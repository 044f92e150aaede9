//! Two BFD sessions, wired together.

use std::time::{Duration, Instant};

use lodestone_bgp::bfd::{BfdSession, BfdState, Config, ControlPacket};
use proptest::prelude::*;

const TICK: Duration = Duration::from_millis(1);

fn config(milliseconds: u64) -> Config {
    Config { interval: Duration::from_millis(milliseconds), multiplier: 3 }
}

struct Pair {
    node: BfdSession,
    router: BfdSession,
    now: Instant,
}

impl Pair {
    fn up(node: Config, router: Config) -> Self {
        let (node, router) = (BfdSession::new(node, 1), BfdSession::new(router, 2));
        let mut pair = Self { node, router, now: Instant::now() };
        pair.run(3_000, || true);
        assert_eq!(pair.states(), [BfdState::Up; 2]);
        pair
    }

    fn states(&self) -> [BfdState; 2] {
        [self.node.state(), self.router.state()]
    }

    /// Returns when the node sent each packet.
    fn run(&mut self, milliseconds: u32, mut arrives: impl FnMut() -> bool) -> Vec<Instant> {
        let mut times = Vec::new();
        for _ in 0..milliseconds {
            self.now += TICK;
            while let Some(packet) = self.node.poll(self.now) {
                times.push(self.now);
                arrives().then(|| self.router.receive(packet, self.now));
            }
            while let Some(packet) = self.router.poll(self.now) {
                arrives().then(|| self.node.receive(packet, self.now));
            }
        }
        times
    }
}

#[test]
fn a_packet_has_these_bytes_and_bad_ones_are_discarded() {
    let first = BfdSession::new(config(50), 0x0102_0304).poll(Instant::now()).unwrap();
    let words = [0x2048_0318, 0x0102_0304, 0, 1_000_000, 50_000, 0u32];
    let good = words.map(u32::to_be_bytes).concat();
    assert_eq!(first.to_bytes()[..], good);
    let faults = [
        ("the version", 0, 0x40),
        ("authentication", 1, 0x44),
        ("multipoint", 1, 0x41),
        ("up, to no one", 1, 0xc0),
        ("the multiplier", 2, 0),
        ("too short", 3, 23),
        ("too long", 3, 25),
    ];
    for (fault, at, byte) in faults {
        let mut bytes = good.clone();
        bytes[at] = byte;
        assert_eq!(ControlPacket::read(&bytes), None, "{fault}");
    }
}

#[test]
fn packets_go_at_the_slower_ends_interval_less_jitter() {
    let times = Pair::up(config(50), config(200)).run(20_000, || true);
    let gaps: Vec<_> = times.windows(2).map(|pair| (pair[1] - pair[0]).as_millis()).collect();
    let (shortest, longest) = (*gaps.iter().min().unwrap(), *gaps.iter().max().unwrap());
    assert!((150..160).contains(&shortest) && (190..=200).contains(&longest), "{gaps:?}");
}

#[test]
fn a_cut_is_a_failure_within_the_detection_time() {
    let mut pair = Pair::up(config(50), config(50));
    pair.run(99, || false);
    assert_eq!(pair.states(), [BfdState::Up; 2]);
    pair.run(51, || false);
    assert_eq!(pair.states(), [BfdState::Down; 2]);
    assert!(pair.node.take_failure());
}

#[test]
fn turning_bfd_off_is_no_failure() {
    let mut pair = Pair::up(config(50), config(50));
    pair.router.shut_down();
    pair.run(5_000, || true);
    assert_eq!(pair.node.state(), BfdState::Down);
    assert!(!pair.node.take_failure());
}

#[test]
fn a_change_of_interval_causes_no_failure() {
    let mut pair = Pair::up(config(50), config(50));
    pair.node.reconfigure(config(900));
    pair.run(3_000, || true);
    assert!(pair.run(3_000, || true).len() <= 5);
    assert!(!pair.node.take_failure() && !pair.router.take_failure());
}

#[test]
fn the_offload_holds_a_slower_routers_session_until_it_is_resumed() {
    let mut pair = Pair::up(config(50), config(300));
    let (answer, mut theirs, mut heard_at) = pair.node.to_offload().unwrap();
    for _ in 0..10_000 {
        pair.now += TICK;
        if let Some(packet) = pair.router.poll(pair.now) {
            (theirs, heard_at) = (packet, pair.now);
            pair.router.receive(answer, pair.now);
        }
    }
    pair.node = BfdSession::resume(config(50), answer, theirs, heard_at);
    pair.run(3_000, || true);
    assert_eq!(pair.states(), [BfdState::Up; 2]);
    assert!(!pair.node.take_failure() && !pair.router.take_failure());
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn both_ends_come_up_after_any_losses(
        intervals in [10..400u64, 10..400u64],
        losses in prop::collection::vec(any::<bool>(), 1..60),
    ) {
        let mut pair = Pair::up(config(intervals[0]), config(intervals[1]));
        let mut losses = losses.into_iter().cycle();
        pair.run(4_000, || losses.next() == Some(false));
        pair.run(7_000, || true);
        prop_assert_eq!(pair.states(), [BfdState::Up; 2]);
    }
}
