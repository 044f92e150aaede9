//! A router's end of a session: bytes written by hand, and a strict reading of what comes back.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use lodestone_bgp::{Attributes, Config, Failure, NextHops, Rib, Session};
use netgauze_bgp_pkt::BgpMessage;
use netgauze_bgp_pkt::path_attribute::{MpReach, MpUnreach, PathAttributeValue as Value};
use netgauze_bgp_pkt::update::BgpUpdateMessage;
use netgauze_bgp_pkt::wire::deserializer::BgpParsingContext;
use netgauze_parse_utils::reader::SliceReader;
use netgauze_parse_utils::traits::ParseFromWithOneInput;

pub const IPV4: &[u8] = &[1, 4, 0, 1, 0, 1];
pub const IPV6: &[u8] = &[1, 4, 0, 2, 0, 1];
pub const AS_64500: &[u8] = &[65, 4, 0, 0, 0xfb, 0xf4];
pub const RESTART: &[u8] = &[64, 2, 0, 120];

pub fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[0xff; 16][..], &(19 + body.len() as u16).to_be_bytes(), &[kind], body].concat()
}

pub fn keepalive() -> Vec<u8> {
    message(4, &[])
}

/// From AS 64500, with a hold time of 90 seconds.
pub fn open(capabilities: &[&[u8]]) -> Vec<u8> {
    let list = capabilities.concat();
    let length = list.len() as u8;
    message(1, &[&[4, 0xfb, 0xf4, 0, 90, 192, 0, 2, 1, length + 2, 2, length], &list[..]].concat())
}

pub fn update(withdrawn: &[u8], attributes: &[u8], announced: &[u8]) -> Vec<u8> {
    let counted = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
    message(2, &[&counted(withdrawn), &counted(attributes), announced].concat())
}

pub fn config() -> Config {
    Config {
        local_asn: 64512,
        peer_asn: 64500,
        router_id: [192, 0, 2, 11].into(),
        hold_seconds: 30,
        restart_seconds: Some(120),
        restarted: true,
        role: None,
        over_ipv6: false,
        next_hops: NextHops {
            v4: Some([192, 0, 2, 11].into()),
            v6: "2001:db8::11".parse().ok(),
            link_local: None,
        },
    }
}

/// Even numbers are IPv4, and odd ones IPv6.
pub fn prefix(number: u16) -> IpNet {
    let [high, low] = number.to_be_bytes();
    let v6 = IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 1, number]);
    if number.is_multiple_of(2) { IpAddr::from([198, 18, high, low]) } else { v6 }.into()
}

pub fn tagged(community: u32) -> Option<Arc<Attributes>> {
    Some(Arc::new(Attributes { communities: vec![community], ..Attributes::default() }))
}

pub struct Router {
    pub session: Session,
    pub rib: Rib,
    pub now: Instant,
    pub four_byte_asns: bool,
    /// Each route's first community.
    pub table: BTreeMap<IpNet, u32>,
    pub heard: Vec<BgpMessage>,
    unread: Vec<u8>,
}

impl Router {
    pub fn new(config: Config) -> Self {
        let now = Instant::now();
        Self {
            session: Session::new(config, now),
            rib: Rib::default(),
            now,
            four_byte_asns: true,
            table: BTreeMap::new(),
            heard: Vec::new(),
            unread: Vec::new(),
        }
    }

    pub fn established() -> Self {
        let mut router = Self::new(config());
        router.establish(&[IPV4, IPV6, AS_64500]);
        router
    }

    pub fn establish(&mut self, capabilities: &[&[u8]]) {
        self.send(&[open(capabilities), keepalive()].concat()).unwrap();
        self.read_all();
    }

    pub fn send(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.session.receive(bytes, &mut self.rib, self.now)
    }

    pub fn wait(&mut self, seconds: u64) -> Result<(), Failure> {
        self.now += Duration::from_secs(seconds);
        self.session.poll(&mut self.rib, self.now)
    }

    pub fn read_all(&mut self) {
        while self.read(usize::MAX) > 0 {}
    }

    pub fn read(&mut self, limit: usize) -> usize {
        self.wait(0).unwrap();
        let count = limit.min(self.session.output().len());
        if count > 0 {
            self.unread.extend(&self.session.output()[..count]);
            self.session.sent(count, self.now);
        }
        while let Some(bytes) = take_message(&mut self.unread) {
            let (asn4, none) = (self.four_byte_asns, HashMap::new());
            let mut strict =
                BgpParsingContext::new(asn4, none, HashMap::new(), true, true, true, true);
            let message = BgpMessage::parse(&mut SliceReader::new(&bytes), &mut strict).unwrap();
            if let BgpMessage::Update(update) = &message {
                self.apply(update);
            }
            self.heard.push(message);
        }
        count
    }

    pub fn updates(&self) -> impl Iterator<Item = &BgpUpdateMessage> {
        self.heard.iter().filter_map(|m| if let BgpMessage::Update(u) = m { Some(u) } else { None })
    }

    /// The code, subcode and data of the last message that is waiting, if it is a NOTIFICATION.
    pub fn notification(&self) -> Option<Vec<u8>> {
        let mut output = [&self.unread, self.session.output()].concat();
        let last = std::iter::from_fn(|| take_message(&mut output)).last()?;
        (last[18] == 3).then(|| last[19..].to_vec())
    }

    fn apply(&mut self, update: &BgpUpdateMessage) {
        macro_rules! prefixes {
            ($list:expr) => {
                $list.iter().map(|entry| IpNet::from(entry.network().address()))
            };
        }
        let mut gone: Vec<_> = prefixes!(update.withdraw_routes()).collect();
        let mut new: Vec<_> = prefixes!(update.nlri()).collect();
        let mut community = 0;
        for attribute in update.path_attributes() {
            match attribute.value() {
                Value::MpReach(MpReach::Ipv4Unicast { nlri, .. }) => new.extend(prefixes!(nlri)),
                Value::MpReach(MpReach::Ipv6Unicast { nlri, .. }) => new.extend(prefixes!(nlri)),
                Value::MpUnreach(MpUnreach::Ipv6Unicast { nlri }) => gone.extend(prefixes!(nlri)),
                Value::Communities(list) => community = list.communities()[0].value(),
                _ => {}
            }
        }
        for prefix in gone {
            assert!(self.table.remove(&prefix).is_some(), "{prefix} was never announced");
        }
        self.table.extend(new.into_iter().map(|prefix| (prefix, community)));
    }
}

fn take_message(bytes: &mut Vec<u8>) -> Option<Vec<u8>> {
    let length = usize::from(u16::from_be_bytes([*bytes.get(16)?, *bytes.get(17)?]));
    assert!((19..=4096).contains(&length), "a message of {length} bytes");
    (bytes.len() >= length).then(|| bytes.drain(..length).collect())
}
