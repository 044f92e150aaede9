//! Writes the UPDATEs that announce and withdraw our routes.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use netgauze_bgp_pkt::BgpMessage;
use netgauze_bgp_pkt::community::{Community, LargeCommunity};
use netgauze_bgp_pkt::nlri::{Ipv4Unicast, Ipv4UnicastAddress, Ipv6Unicast, Ipv6UnicastAddress};
use netgauze_bgp_pkt::path_attribute::{
    As2PathSegment, As4Path, As4PathSegment, AsPath, AsPathSegmentType::AsSequence, Communities,
    LargeCommunities, LocalPreference, MpReach, MpUnreach, NextHop, OnlyToCustomer, Origin,
    PathAttribute, PathAttributeValue as Value,
};
use netgauze_bgp_pkt::update::BgpUpdateMessage;
use netgauze_parse_utils::WritablePdu;

use super::framing::MAX_LENGTH;
use super::two_byte_asn;
use crate::rib::Group;
use crate::{Attributes, IpFamily};

const DEFAULT_LOCAL_PREFERENCE: u32 = 100;

/// Writes routes in the form that the two OPENs have settled on.
pub struct Writer {
    /// Our AS number for the AS_PATH, or `None` for an internal peer.
    pub prepended_asn: Option<u32>,
    pub only_to_customer: bool,
    pub four_byte_asns: bool,
    /// The next hop of each family that the session carries.
    pub next_hops: BTreeMap<IpFamily, IpAddr>,
    pub link_local: Option<Ipv6Addr>,
}

impl Writer {
    /// How many host routes fit in one message.
    pub fn room(&self, group: &Group) -> usize {
        let each = if group.1 == IpFamily::V4 { 1 + 4 } else { 1 + 16 };
        (MAX_LENGTH - self.message(group, &[]).len()) / each
    }

    pub fn write(&self, group: &Group, prefixes: &[IpNet], out: &mut Vec<u8>) {
        super::write(&self.message(group, prefixes), out);
    }

    /// End-of-RIB is an UPDATE that withdraws nothing (RFC 4724, 2).
    pub fn write_end_of_rib(&self, family: IpFamily, out: &mut Vec<u8>) {
        self.write(&(None, family), &[], out);
    }

    fn message(&self, (attributes, family): &Group, prefixes: &[IpNet]) -> BgpMessage {
        let (v4, v6) = by_family(prefixes);
        let update = |withdrawn: Box<[_]>, values: Vec<Value>, announced: Box<[_]>| {
            let attributes: Box<[_]> = values.into_iter().map(with_flags).collect();
            BgpMessage::Update(BgpUpdateMessage::new(withdrawn, attributes, announced))
        };
        let Some(attributes) = attributes else {
            let unreach = Value::MpUnreach(MpUnreach::Ipv6Unicast { nlri: v6 });
            let values = (*family == IpFamily::V6).then_some(unreach).into_iter().collect();
            return update(v4, values, [].into());
        };
        let next_hop_local = self.link_local;
        let mut values = self.path(attributes);
        let reach = match (family, self.next_hops[family]) {
            (_, IpAddr::V4(next_hop)) => {
                values.insert(2, Value::NextHop(NextHop::new(next_hop)));
                return update([].into(), values, v4);
            }
            (IpFamily::V4, next_hop) => MpReach::Ipv4Unicast { next_hop, next_hop_local, nlri: v4 },
            (IpFamily::V6, IpAddr::V6(next_hop_global)) => {
                MpReach::Ipv6Unicast { next_hop_global, next_hop_local, nlri: v6 }
            }
        };
        // MP_REACH_NLRI is the first attribute, as RFC 7606 asks.
        values.insert(0, Value::MpReach(reach));
        update([].into(), values, [].into())
    }

    /// The path attributes, in the order of their type codes.
    fn path(&self, attributes: &Attributes) -> Vec<Value> {
        let asn = self.prepended_asn;
        let long: Vec<_> = asn.iter().map(|asn| As4PathSegment::new(AsSequence, [*asn])).collect();
        let short = asn.iter().map(|asn| As2PathSegment::new(AsSequence, [two_byte_asn(*asn)]));
        let path = if self.four_byte_asns {
            AsPath::as4_path_segments(long.clone())
        } else {
            AsPath::as2_path_segments(short.collect::<Vec<_>>())
        };
        let mut values = vec![Value::Origin(Origin::IGP), Value::AsPath(path)];
        if asn.is_none() {
            let preference = attributes.local_preference.unwrap_or(DEFAULT_LOCAL_PREFERENCE);
            values.push(Value::LocalPreference(LocalPreference::new(preference)));
        }
        if let Some(list) = limited(&attributes.communities, Community::new) {
            values.push(Value::Communities(Communities::new(list)));
        }
        if !self.four_byte_asns && asn.is_some_and(|asn| asn > u16::MAX.into()) {
            values.push(Value::As4Path(As4Path::new(long)));
        }
        let large = |[asn, first, second]: [u32; 3]| LargeCommunity::new(asn, first, second);
        if let Some(list) = limited(&attributes.large_communities, large) {
            values.push(Value::LargeCommunities(LargeCommunities::new(list)));
        }
        if let Some(asn) = asn.filter(|_| self.only_to_customer) {
            values.push(Value::OnlyToCustomer(OnlyToCustomer::new(asn)));
        }
        values
    }
}

fn limited<T: Copy, C>(communities: &[T], convert: impl Fn(T) -> C) -> Option<Vec<C>> {
    let kept = communities.iter().copied().take(Attributes::MAX_COMMUNITIES);
    (!communities.is_empty()).then(|| kept.map(convert).collect())
}

/// Leaves out multicast and broadcast prefixes, which no UPDATE may carry.
fn by_family(prefixes: &[IpNet]) -> (Box<[Ipv4UnicastAddress]>, Box<[Ipv6UnicastAddress]>) {
    let (mut v4, mut v6) = (Vec::new(), Vec::new());
    for prefix in prefixes {
        match *prefix {
            IpNet::V4(net) => {
                v4.extend(Ipv4Unicast::from_net(net).map(Ipv4UnicastAddress::new_no_path_id));
            }
            IpNet::V6(net) => {
                v6.extend(Ipv6Unicast::from_net(net).map(|net| Ipv6UnicastAddress::new(None, net)));
            }
        }
    }
    (v4.into(), v6.into())
}

fn with_flags(value: Value) -> PathAttribute {
    let (optional, transitive, may_be_long) = match &value {
        Value::MpReach(_) | Value::MpUnreach(_) => (true, false, true),
        Value::Communities(_) | Value::LargeCommunities(_) => (true, true, true),
        Value::As4Path(_) | Value::OnlyToCustomer(_) => (true, true, false),
        _ => (false, true, false),
    };
    PathAttribute::from(optional, transitive, false, may_be_long, value)
        .expect("these are the flags that the RFCs give each attribute")
}
