//! Packet sockets, which send and receive raw Ethernet frames.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::time::Duration;

use etherparse::{EtherType, IpNumber, icmpv6};
use lodestone_ebpf::Mac;
use rustix::event::{PollFd, PollFlags, poll};
use socket2::{Domain, Protocol, SockAddr, SockAddrStorage, SockFilter, Socket, Type};

pub const BROADCAST: [u8; 6] = [0xff; 6];

/// Sends on any link, and receives nothing.
pub struct Sender(Socket);

impl Sender {
    pub fn new() -> io::Result<Self> {
        let socket = Socket::new(Domain::PACKET, Type::RAW, None)?;
        socket.set_write_timeout(Some(Duration::from_millis(10)))?;
        Ok(Self(socket))
    }

    /// A sender whose frames skip TC egress, where our programs would answer this node's ARP and
    /// NDP.
    pub fn unhooked() -> io::Result<Self> {
        let (sender, on) = (Self::new()?, 1 as libc::c_int);
        let (level, name) = (libc::SOL_PACKET, libc::PACKET_QDISC_BYPASS);
        let (value, length) = (std::ptr::from_ref(&on).cast(), size_of_val(&on) as u32);
        // SAFETY: `value` points at `length` bytes.
        let result = unsafe { libc::setsockopt(sender.0.as_raw_fd(), level, name, value, length) };
        if result == 0 { Ok(sender) } else { Err(io::Error::last_os_error()) }
    }

    pub fn send(&self, link: u32, frame: &[u8]) -> io::Result<()> {
        self.0.send_to(frame, &link_address(link)).map(drop)
    }
}

pub struct Arrival {
    pub link: u32,
    pub from: Mac,
    /// The length of the payload, which follows the Ethernet header.
    pub length: usize,
}

/// Takes the frames of one Ethernet type from every link.
pub struct Receiver(Socket);

impl Receiver {
    pub fn new(ether_type: u16) -> io::Result<Self> {
        let protocol = Protocol::from(i32::from(ether_type.to_be()));
        Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), Some(protocol)).map(Self)
    }

    /// Takes only neighbour advertisements, which other IPv6 traffic would crowd out.
    pub fn of_advertisements() -> io::Result<Self> {
        const LOAD_BYTE: u16 = (libc::BPF_LD | libc::BPF_B | libc::BPF_ABS) as u16;
        const IF_EQUAL: u16 = (libc::BPF_JMP | libc::BPF_JEQ) as u16;
        const KEEP_BYTES: u16 = libc::BPF_RET as u16;
        let receiver = Self::new(EtherType::IPV6.0)?;
        receiver.0.attach_filter(&[
            // The next header, and then the ICMPv6 type.
            SockFilter::new(LOAD_BYTE, 0, 0, 6),
            SockFilter::new(IF_EQUAL, 0, 3, IpNumber::IPV6_ICMP.0.into()),
            SockFilter::new(LOAD_BYTE, 0, 0, 40),
            SockFilter::new(IF_EQUAL, 0, 1, icmpv6::TYPE_NEIGHBOR_ADVERTISEMENT.into()),
            SockFilter::new(KEEP_BYTES, 0, 0, u32::MAX),
            SockFilter::new(KEEP_BYTES, 0, 0, 0),
        ])?;
        Ok(receiver)
    }

    /// Blocks until a frame is ready, `limit` has passed, or a signal comes.
    pub fn wait(&self, limit: Option<Duration>) {
        let limit = limit.and_then(|limit| limit.try_into().ok());
        let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], limit.as_ref());
    }

    /// Returns `None` at once if no frame is ready.
    pub fn receive(&self, buffer: &mut [u8]) -> Option<Arrival> {
        // SAFETY: the kernel writes only initialised bytes, and a packet socket's addresses are
        // `sockaddr_ll`.
        unsafe {
            let buffer = &mut *(std::ptr::from_mut(buffer) as *mut [MaybeUninit<u8>]);
            let (length, from) = self.0.recv_from(buffer).ok()?;
            let from = *from.as_storage().view_as::<libc::sockaddr_ll>();
            Some(Arrival {
                link: from.sll_ifindex as u32,
                from: Mac::new(*from.sll_addr.first_chunk()?),
                length,
            })
        }
    }
}

fn link_address(index: u32) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is a socket address, and is valid when zeroed. The length is its own.
    unsafe {
        let address = storage.view_as::<libc::sockaddr_ll>();
        address.sll_family = libc::AF_PACKET as u16;
        address.sll_ifindex = index as i32;
        SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32)
    }
}
