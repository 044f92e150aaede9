//! A blocking netlink socket to netfilter.

use anyhow::Result;
use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner};
use netlink_sys::{Socket, SocketAddr};
use rustix::net::sockopt::set_socket_send_buffer_size_force;

/// Every kernel's default send buffer is at least this large.
const SEND_BUFFER_BYTES: usize = 1 << 16;

pub struct Netfilter(Socket);

pub type Request = NetlinkMessage<NetfilterMessage>;

pub fn request(
    header: NetfilterHeader,
    inner: impl Into<NetfilterMessageInner>,
    flags: u16,
) -> Request {
    let mut request = Request::from(NetfilterMessage::new(header, inner));
    request.header.flags = NLM_F_REQUEST | flags;
    request.finalize();
    request
}

impl Netfilter {
    pub fn open() -> Result<Self> {
        let socket = Socket::new(libc::NETLINK_NETFILTER)?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self(socket))
    }

    /// Sends `requests` as one datagram, and reads up to the end of a dump, an acknowledgement
    /// or an error. Only the last request may ask for an acknowledgement.
    pub fn exchange(
        &self,
        requests: &[Request],
        mut each: impl FnMut(NetfilterMessageInner),
    ) -> Result<()> {
        let mut datagram = Vec::new();
        for request in requests {
            let start = datagram.len();
            datagram.resize(start + request.buffer_len(), 0);
            request.serialize(&mut datagram[start..]);
        }
        // A transaction must be one datagram, however large.
        if datagram.len() > SEND_BUFFER_BYTES {
            set_socket_send_buffer_size_force(&self.0, datagram.len())?;
        }
        self.0.send(&datagram, 0)?;
        loop {
            let (received, _) = self.0.recv_from_full()?;
            let mut rest = &received[..];
            while let Some(length) = rest.first_chunk().map(|bytes| u32::from_ne_bytes(*bytes)) {
                // The library parses every message that we need, so others are skipped.
                match Request::deserialize(rest).map(|message| message.payload) {
                    Ok(NetlinkPayload::InnerMessage(message)) => each(message.inner),
                    Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                        return Err(error.to_io().into());
                    }
                    Ok(NetlinkPayload::Error(_) | NetlinkPayload::Done(_)) => return Ok(()),
                    _ => {}
                }
                rest = rest.get((length as usize).max(1).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}
