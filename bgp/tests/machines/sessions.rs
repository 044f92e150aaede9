//! Opening, keeping and ending a session.

use lodestone_bgp::{Config, Failure, IpFamily, NextHops, State};
use netgauze_bgp_pkt::BgpMessage;

use crate::router::*;

#[test]
fn our_open_has_these_bytes() {
    let router = Router::new(Config { local_asn: 4_200_000_000, ..config() });
    let fixed = [4, 0x5b, 0xa0, 0, 30, 192, 0, 2, 11, 34, 2, 32];
    let (refresh, asn) = ([2, 0], [65, 4, 0xfa, 0x56, 0xea, 0]);
    let restart = [64, 10, 0x80, 120, 0, 1, 1, 0x80, 0, 2, 1, 0x80];
    let body = [&fixed, IPV4, IPV6, &refresh, &asn, &restart].concat();
    assert_eq!(router.session.output(), message(1, &body));
}

#[test]
fn keepalives_go_at_a_third_of_the_hold_time_and_silence_ends_the_session() {
    let mut router = Router::established();
    router.heard.clear();
    for expected in [1, 2] {
        assert_eq!((router.session.deadline() - router.now).as_secs(), 10);
        router.wait(10).unwrap();
        router.read_all();
        assert_eq!(router.heard, vec![BgpMessage::KeepAlive; expected]);
    }
    assert_eq!(router.wait(10), Err(Failure::HoldTimerExpired));
    assert_eq!(router.notification(), Some(vec![4, 0]));
}

#[test]
fn a_hold_time_of_zero_needs_no_keepalives() {
    let mut router = Router::new(Config { hold_seconds: 0, ..config() });
    router.establish(&[IPV4]);
    router.wait(100_000).unwrap();
    assert!(router.session.output().is_empty());
    assert!(router.session.deadline() > router.now);
}

#[test]
fn a_router_that_never_opens_is_given_up_on() {
    assert_eq!(Router::new(config()).wait(30), Err(Failure::HoldTimerExpired));
}

#[test]
fn the_two_wrong_asns_are_told_apart() {
    let mut router = Router::new(Config { peer_asn: 64501, ..config() });
    let failure = Failure::WrongPeerAsn { expected: 64501, actual: 64500 };
    assert_eq!(router.send(&open(&[IPV4])), Err(failure));
    assert_eq!(router.notification(), Some(vec![2, 2]));

    let mut router = Router::new(config());
    assert_eq!(router.send(&message(3, &[2, 2])), Err(Failure::WrongLocalAsn(64512)));
    assert_eq!(router.notification(), None);
}

#[test]
fn an_operators_shutdown_message_is_shown_with_its_control_characters_escaped() {
    let failure = Router::established().send(&message(3, b"\x06\x02\x06back\n!")).unwrap_err();
    let expected = r#"the router ended the session: administrative shutdown (6/2): "back\n!""#;
    assert_eq!(failure.to_string(), expected);
}

#[test]
fn families_are_those_that_both_ends_can_carry() {
    let unnumbered = NextHops { link_local: "fe80::11".parse().ok(), ..NextHops::default() };
    let unnumbered = Config { over_ipv6: true, next_hops: unnumbered, ..config() };
    let extended_next_hop = &[5, 6, 0, 1, 0, 1, 0, 2];
    let cases: [(_, &[&[u8]], &[_]); 4] = [
        (config(), &[RESTART], &[IpFamily::V4]),
        (config(), &[IPV6], &[IpFamily::V6]),
        (unnumbered.clone(), &[IPV4, IPV6], &[IpFamily::V6]),
        (unnumbered.clone(), &[IPV4, IPV6, extended_next_hop], &IpFamily::BOTH),
    ];
    for (config, capabilities, families) in cases {
        let mut router = Router::new(config);
        router.establish(capabilities);
        assert!(router.session.families().iter().eq(families), "{capabilities:?}");
    }
    assert_eq!(Router::new(unnumbered).send(&open(&[IPV4])), Err(Failure::NoCommonFamily));
}

#[test]
fn capabilities_that_we_cannot_read_and_long_parameters_are_tolerated() {
    let (unknown_family, bad_host_name) = ([1, 4, 0xff, 0xfe, 0, 99], [73, 2, 9, 0xff]);
    let list =
        [&unknown_family[..], &bad_host_name, &[200, 250], &[0; 250], IPV6, RESTART].concat();
    let length = |extra: usize| ((list.len() + extra) as u16).to_be_bytes();
    let fixed = [4, 0xfb, 0xf4, 0, 90, 192, 0, 2, 1, 255, 255];
    let open = message(1, &[&fixed[..], &length(3), &[2], &length(0), &list].concat());

    let mut router = Router::new(config());
    for byte in [open, keepalive()].concat() {
        router.send(&[byte]).unwrap();
    }
    assert_eq!(router.session.state(), State::Established);
    assert!(router.session.is_graceful());
    assert_eq!(router.session.families(), [IpFamily::V6].into());
}
