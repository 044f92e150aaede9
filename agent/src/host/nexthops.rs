//! The kernel's nexthop objects, which a route may name in place of a gateway.
//!
//! netlink-packet-route has no types for them, so this reads `linux/nexthop.h`'s messages itself.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;
use futures::{Stream, StreamExt};
use rtnetlink::MulticastGroup;
use rtnetlink::packet_core::{
    DefaultMessage, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload, NlasIterator,
    parse_ip, parse_u32,
};
use rtnetlink::proto::new_connection;
use rtnetlink::sys::{AsyncSocket, SocketAddr};
use tokio_util::task::AbortOnDropHandle;

const RTM_GETNEXTHOP: u16 = 106;
const HEADER_BYTES: usize = 8;
const NHA_ID: u16 = 1;
const NHA_GROUP: u16 = 2;
const NHA_OIF: u16 = 5;
const NHA_GATEWAY: u16 = 6;
/// A member of a group is its ID, followed by its weight and padding.
const MEMBER_BYTES: usize = 8;

#[derive(Default)]
pub struct Nexthops(BTreeMap<u32, Nexthop>);

#[derive(Default)]
struct Nexthop {
    link: Option<u32>,
    gateway: Option<IpAddr>,
    members: Vec<u32>,
}

impl Nexthops {
    pub async fn read() -> Result<Self> {
        let (connection, handle, _) = new_connection::<DefaultMessage>(libc::NETLINK_ROUTE)?;
        let _task = AbortOnDropHandle::new(tokio::spawn(connection));
        let mut dump =
            NetlinkMessage::from(DefaultMessage::new(RTM_GETNEXTHOP, vec![0; HEADER_BYTES]));
        dump.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
        let (mut replies, mut this) =
            (handle.request(dump, SocketAddr::new(0, 0))?, Self::default());
        while let Some(reply) = replies.next().await {
            if let NetlinkPayload::InnerMessage(message) = reply?.payload {
                this.add(message.payload().get(HEADER_BYTES..).unwrap_or_default())?;
            }
        }
        Ok(this)
    }

    fn add(&mut self, attributes: &[u8]) -> Result<()> {
        let (mut id, mut nexthop) = (0, Nexthop::default());
        for attribute in NlasIterator::new(attributes)? {
            let value = attribute.value();
            match attribute.kind_bare() {
                NHA_ID => id = parse_u32(value)?,
                NHA_OIF => nexthop.link = Some(parse_u32(value)?),
                NHA_GATEWAY => nexthop.gateway = Some(parse_ip(value)?),
                NHA_GROUP => {
                    let members = value.as_chunks::<MEMBER_BYTES>().0.iter();
                    nexthop.members = members.flat_map(|one| parse_u32(&one[..4])).collect();
                }
                _ => {}
            }
        }
        self.0.insert(id, nexthop);
        Ok(())
    }

    /// Each link of a nexthop or of a group, and the gateway there.
    pub fn resolve(&self, id: u32) -> impl Iterator<Item = (u32, Option<IpAddr>)> {
        let members = self.0.get(&id).into_iter().flat_map(|group| &group.members);
        let all = members.copied().chain([id]).filter_map(|id| self.0.get(&id));
        all.filter_map(|nexthop| Some((nexthop.link?, nexthop.gateway)))
    }
}

/// Yields whenever a nexthop object changes. The routes that name it get no event of their own.
pub fn changes() -> Result<impl Stream<Item = ()> + Unpin> {
    let (connection, handle, events) = new_connection::<DefaultMessage>(libc::NETLINK_ROUTE)?;
    let socket = connection.socket_ref().socket_ref();
    socket.bind(&SocketAddr::new(0, 0))?;
    socket.add_membership(MulticastGroup::Nexthop as u32)?;
    let running = (AbortOnDropHandle::new(tokio::spawn(connection)), handle);
    Ok(events.ready_chunks(1024).map(move |_| _ = &running))
}
