//! Good input, damaged at random.

use std::time::{Duration, Instant};

use lodestone_bgp::{Failure, bfd};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::router::*;

type Damage = Vec<(Index, u8, u8)>;

fn damage() -> impl Strategy<Value = Damage> {
    let byte = prop_oneof![any::<u8>(), 0..8u8, Just(255)];
    prop::collection::vec((any::<Index>(), 0..6u8, byte), 0..5)
}

fn damaged(mut bytes: Vec<u8>, damage: &Damage) -> Vec<u8> {
    for (at, kind, byte) in damage {
        let at = at.index(bytes.len() + 1);
        match kind {
            0 => bytes.insert(at, *byte),
            1 => bytes.truncate(at),
            _ => bytes.iter_mut().skip(at).take(1).for_each(|old| *old = *byte),
        }
    }
    bytes
}

/// A conversation that uses every reader.
fn script() -> [Vec<u8>; 6] {
    let others: [&[u8]; 6] = [
        &[5, 6, 0, 1, 0, 1, 0, 2],
        &[69, 4, 0, 1, 1, 3],
        &[73, 4, 1, b'r', 1, b'd'],
        &[71, 7, 0, 1, 1, 0, 0, 0, 9],
        &[9, 1, 0],
        &[8, 4, 0, 1, 4, 2],
    ];
    let reach = [&[0x90, 14, 0, 24, 0, 2, 1, 16][..], &[0x20; 16], &[0, 16, 0x20, 1]].concat();
    [
        open(&[IPV4, IPV6, AS_64500, RESTART, &others.concat()]),
        keepalive(),
        update(&[8, 10], &[0x40, 1, 1, 0, 0x40, 2, 0, 0x40, 3, 4, 192, 0, 2, 1], &[16, 10, 1]),
        update(&[], &[&reach[..], &[0x80, 15, 5, 0, 2, 1, 8, 0x20]].concat(), &[]),
        message(5, &[0, 1, 0, 1]),
        message(3, b"\x06\x02\x03bye"),
    ]
}

#[test]
fn the_script_is_sound_to_its_last_message() {
    let failure = Router::new(config()).send(&script().concat()).unwrap_err();
    assert!(failure.to_string().ends_with("\"bye\""), "{failure}");
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn bgp_answers_damage_with_a_notification_or_not_at_all(
        cases in prop::collection::vec((0..6usize, any::<bool>(), damage(), 1..200usize), 40),
    ) {
        for (target, spares_header, damage, chunk) in cases {
            let mut script = script();
            let good = script[target].clone();
            script[target] = match spares_header {
                true => message(good[18], &damaged(good[19..].to_vec(), &damage)),
                false => damaged(good, &damage),
            };
            let mut router = Router::new(config());
            router.rib.set(prefix(1), tagged(1));
            let outcome = script.concat().chunks(chunk).try_for_each(|bytes| {
                router.send(bytes).and_then(|()| router.wait(0))
            });
            let is_answered = !matches!(outcome, Ok(()) | Err(Failure::Notified(_) | Failure::WrongLocalAsn(_)));
            prop_assert_eq!(router.notification().is_some(), is_answered, "{:?}", outcome);
            prop_assert!(outcome.err().is_none_or(|failure| !failure.to_string().contains('\n')));
        }
    }

    #[test]
    fn bfd_sends_only_sound_packets_and_never_spins(
        events in prop::collection::vec((0..4u8, damage(), 0..400u64), 0..200),
    ) {
        let config = bfd::Config { interval: Duration::from_millis(50), multiplier: 3 };
        let (mut session, mut now) = (bfd::BfdSession::new(config, 7), Instant::now());
        for (state, damage, milliseconds) in events {
            let words = [0x2000_0318 | u32::from(state) << 22, 9, 7, 50_000, 50_000, 0];
            let bytes = damaged(words.into_iter().flat_map(u32::to_be_bytes).collect(), &damage);
            bfd::ControlPacket::read(&bytes).inspect(|packet| session.receive(*packet, now));
            now += Duration::from_millis(milliseconds);
            let sent: Vec<_> = std::iter::from_fn(|| session.poll(now)).take(3).collect();
            prop_assert!(sent.len() <= 2 && session.deadline().is_none_or(|deadline| deadline > now));
            for packet in sent {
                prop_assert_eq!(bfd::ControlPacket::read(&packet.to_bytes()), Some(packet));
                prop_assert!(!(packet.is_poll && packet.is_final));
            }
        }
    }
}
