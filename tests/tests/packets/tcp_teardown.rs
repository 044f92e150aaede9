//! What ends a TCP connection, and what only looks as if it did.

use std::net::SocketAddr;

use lodestone_agent::datapath;
use lodestone_proto::agent::pod::Mode;

use crate::build::{Body, Packet, packet};
use crate::rig::{LIMITS, NodeWithPods, Outcome, VARIANTS, identity};

const CLIENT: usize = 0;
const POD: usize = 1;
/// Longer than the table keeps a connection that has ended.
const QUIET_SECONDS: u32 = 40;
/// How long a half-closed connection must last, by RFC 5382.
const HALF_CLOSED_SECONDS: u32 = (2 * 60 + 4) * 60;

/// One connection between a pod and a host outside, with each side's next sequence number.
struct TcpFlow<'a> {
    rig: &'a mut NodeWithPods,
    remote: SocketAddr,
    public: SocketAddr,
    next: [u32; 2],
}

impl TcpFlow<'_> {
    fn segment(&self, from: usize, flags: &'static str, ahead: u32) -> Packet {
        let (sequence, acknowledged) = (self.next[from].wrapping_add(ahead), self.next[1 - from]);
        let [src, dst] = [[self.remote, self.public], [self.rig.pod(2), self.remote]][from];
        let segment = packet(src, dst, Body::Tcp { flags, sequence, acknowledged });
        if flags.contains('F') { segment } else { Packet { payload: Vec::new(), ..segment } }
    }

    /// Sends a segment whose sequence number is `ahead` of the right one, and advances neither
    /// side.
    fn forge(&mut self, from: usize, flags: &'static str, ahead: u32) {
        let frame = self.segment(from, flags, ahead);
        let node = &mut self.rig.node;
        let outcome = match from {
            CLIENT => node.receive(&frame.bytes()),
            _ => node.transmit(&frame.outbound().bytes()),
        };
        let Outcome::Passed(out) = outcome else { panic!("{flags} from {from}: {outcome:?}") };
        if from == POD {
            self.public = crate::build::ends_of(&out).0;
            assert_eq!(self.public.ip(), self.rig.v.public(128));
        }
    }

    fn send(&mut self, from: usize, flags: &'static str) {
        self.forge(from, flags, 0);
        let taken =
            self.segment(from, flags, 0).payload.len() + usize::from(flags.contains(['S', 'F']));
        self.next[from] = self.next[from].wrapping_add(taken as u32);
    }

    fn lasts(&mut self, seconds: u32) -> bool {
        self.rig.node.sweeper.sweep(datapath::now().after(seconds)).unwrap() == 1
    }
}

/// Runs `test` with each side in turn, on a new connection to a Service and on one from an identity.
fn on_each_connection(test: impl Fn(&mut TcpFlow, usize)) {
    for v in VARIANTS {
        let mut rig = NodeWithPods::with_limits(v, LIMITS);
        let public = SocketAddr::new(v.public(128), 80);
        let address = lodestone_proto::agent::Address {
            ports: v.service(public, 1, &[(1, 2, true)]).ports,
            ..rig.shared(128)
        };
        rig.set(&[address], vec![identity(2, Mode::Shared, &[public.ip()])]);
        for (port, (opener, side)) in
            (1..).zip([(CLIENT, CLIENT), (CLIENT, POD), (POD, CLIENT), (POD, POD)])
        {
            let next = [u32::MAX - 3, 7_000_000];
            let mut connection = TcpFlow { rig: &mut rig, remote: v.client(port), public, next };
            for (from, flags) in [(opener, "S"), (1 - opener, "S."), (opener, ".")] {
                connection.send(from, flags);
            }
            test(&mut connection, side);
            assert!(!connection.lasts(u32::MAX / 2));
        }
    }
}

#[test]
fn a_reset_or_a_fin_with_a_wrong_number_ends_nothing() {
    on_each_connection(|connection, side| {
        for ahead in [1 << 31, 1 << 20, 1000_u32.wrapping_neg()] {
            for flags in ["R", "R.", "F."] {
                connection.forge(side, flags, ahead);
                assert!(connection.lasts(QUIET_SECONDS), "{flags} from {side}, {ahead} ahead");
            }
            connection.forge(1 - side, "F.", ahead);
            [side, 1 - side].into_iter().for_each(|from| connection.send(from, "."));
            assert!(connection.lasts(HALF_CLOSED_SECONDS));
        }
        // The other side answers a reset that is within its window.
        connection.forge(side, "R", 1000);
        connection.send(1 - side, ".");
        assert!(connection.lasts(HALF_CLOSED_SECONDS));
    });
}

#[test]
fn a_reset_that_the_other_side_takes_ends_it() {
    on_each_connection(|connection, side| {
        connection.send(side, "R");
        assert!(!connection.lasts(0));
    });
    // This reset is ahead of the acknowledged data, as it follows bytes that were never
    // acknowledged.
    on_each_connection(|connection, side| {
        connection.forge(side, "R", 1000);
        assert!(!connection.lasts(QUIET_SECONDS));
    });
}

#[test]
fn a_half_closed_connection_lasts_until_the_other_half_closes() {
    on_each_connection(|connection, side| {
        connection.send(side, "F.");
        connection.send(1 - side, ".");
        assert!(connection.lasts(HALF_CLOSED_SECONDS));
        connection.send(1 - side, "F.");
        connection.send(side, ".");
        assert!(!connection.lasts(0));
        // The FIN is retransmitted, as if the last acknowledgement had been lost.
        connection.forge(1 - side, "F.", 14_u32.wrapping_neg());
        connection.send(side, ".");
        assert!(!connection.lasts(0));
    });
}
