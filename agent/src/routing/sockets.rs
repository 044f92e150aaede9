//! The sockets of BGP, BFD and router discovery.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::num::NonZeroU32;
use std::os::fd::AsRawFd;

use socket2::{Domain, Protocol, SockAddr, SockFilter, Socket, Type};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};

/// Everything is sent with this TTL, so that routers that check it (RFC 5082) accept it.
const MAX_TTL: u32 = 255;
/// CS6, the class of routing protocols.
const NETWORK_CONTROL: u32 = 0xc0;
const BFD_PORT: u16 = 3784;
pub const BFD_SOURCE_PORTS: std::ops::RangeInclusive<u16> = 49152..=u16::MAX;

/// The two ends of a session.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SessionEnds {
    pub local: IpAddr,
    pub remote: IpAddr,
    pub link: Option<u32>,
}

impl SessionEnds {
    /// Without a `source`, asks the kernel which it would use. Nothing is sent.
    pub fn find(source: Option<IpAddr>, remote: IpAddr, link: Option<u32>) -> io::Result<Self> {
        let mut ends = Self { local: source.unwrap_or(remote), remote, link };
        if source.is_none() {
            let socket = ends.socket(Type::DGRAM, None)?;
            socket.connect(&ends.remote(BFD_PORT).into())?;
            ends.local = socket.local_addr()?.as_socket().ok_or(ErrorKind::Unsupported)?.ip();
        }
        Ok(ends)
    }

    pub fn local(&self, port: u16) -> SocketAddr {
        scoped(self.local, port, self.link)
    }

    pub fn remote(&self, port: u16) -> SocketAddr {
        scoped(self.remote, port, self.link)
    }

    pub async fn connect(&self, port: u16, password: Option<&[u8]>) -> io::Result<TcpStream> {
        let socket = self.socket(Type::STREAM, None)?;
        socket.set_tcp_nodelay(true)?;
        password.map_or(Ok(()), |key| sign_with_md5(&socket, self.remote(0), key))?;
        socket.bind(&self.local(0).into())?;
        TcpSocket::from_std_stream(socket.into()).connect(self.remote(port)).await
    }

    /// Takes only the router's control packets, from this link, and with a TTL that shows that
    /// they were not forwarded. No pod can send such a packet.
    pub fn bfd_receiver(&self) -> io::Result<UdpSocket> {
        let socket = self.socket(Type::DGRAM, None)?;
        accept_only_neighbours(&socket, self.remote)?;
        socket.set_reuse_address(true)?;
        socket.bind(&self.local(BFD_PORT).into())?;
        // Port 0 matches any, so each router's packets go to its own socket.
        socket.connect(&self.remote(0).into())?;
        UdpSocket::from_std(socket.into())
    }

    pub fn bfd_sender(&self, port: u16) -> io::Result<std::net::UdpSocket> {
        let socket = self.socket(Type::DGRAM, None)?;
        socket.bind(&self.local(port).into())?;
        Ok(socket.into())
    }

    pub fn bfd_destination(&self) -> SocketAddr {
        self.remote(BFD_PORT)
    }

    /// A socket for neighbour discovery. The kernel fills in and checks ICMPv6 checksums.
    pub fn icmpv6(&self) -> io::Result<UdpSocket> {
        let socket = self.socket(Type::RAW, Some(Protocol::ICMPV6))?;
        accept_only_neighbours(&socket, self.remote)?;
        socket.set_multicast_hops_v6(MAX_TTL)?;
        socket.set_multicast_loop_v6(false)?;
        UdpSocket::from_std(socket.into())
    }

    fn socket(&self, kind: Type, protocol: Option<Protocol>) -> io::Result<Socket> {
        let socket =
            Socket::new(Domain::for_address(self.remote(0)), kind.nonblocking(), protocol)?;
        let link = self.link.and_then(NonZeroU32::new);
        if self.remote.is_ipv4() {
            socket.set_ttl_v4(MAX_TTL)?;
            socket.set_tos_v4(NETWORK_CONTROL)?;
            socket.bind_device_by_index_v4(link)?;
        } else {
            socket.set_unicast_hops_v6(MAX_TTL)?;
            socket.set_tclass_v6(NETWORK_CONTROL)?;
            socket.bind_device_by_index_v6(link)?;
        }
        Ok(socket)
    }
}

fn scoped(ip: IpAddr, port: u16, link: Option<u32>) -> SocketAddr {
    match (ip, link) {
        (IpAddr::V6(ip), Some(link)) if ip.is_unicast_link_local() => {
            SocketAddrV6::new(ip, port, 0, link).into()
        }
        _ => SocketAddr::new(ip, port),
    }
}

/// Drops packets whose TTL is not 255. `IP_MINTTL` works only for TCP, so this is a socket filter.
fn accept_only_neighbours(socket: &Socket, of_family: IpAddr) -> io::Result<()> {
    use libc::{BPF_ABS, BPF_B, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, SKF_NET_OFF};
    let ttl = SKF_NET_OFF + if of_family.is_ipv4() { 8 } else { 7 };
    socket.attach_filter(&[
        SockFilter::new((BPF_LD | BPF_B | BPF_ABS) as u16, 0, 0, ttl as u32),
        SockFilter::new((BPF_JMP | BPF_JEQ) as u16, 0, 1, MAX_TTL),
        SockFilter::new(BPF_RET as u16, 0, 0, u32::MAX),
        SockFilter::new(BPF_RET as u16, 0, 0, 0),
    ])
}

/// Turns on TCP MD5 signatures (RFC 2385).
fn sign_with_md5(socket: &Socket, remote: SocketAddr, password: &[u8]) -> io::Result<()> {
    /// `struct tcp_md5sig` of `linux/tcp.h`.
    #[repr(C)]
    struct Signature {
        address: socket2::SockAddrStorage,
        flags_and_prefix_length: [u8; 2],
        key_length: u16,
        link: i32,
        key: [u8; libc::TCP_MD5SIG_MAXKEYLEN],
    }
    let mut signature = Signature {
        address: SockAddr::from(remote).as_storage(),
        flags_and_prefix_length: [0; 2],
        key_length: password.len() as u16,
        link: 0,
        key: [0; _],
    };
    signature
        .key
        .get_mut(..password.len())
        .ok_or(ErrorKind::InvalidInput)?
        .copy_from_slice(password);
    let (value, size) = ((&raw const signature).cast(), size_of::<Signature>() as u32);
    // SAFETY: `value` points to `size` bytes, which the kernel only reads.
    match unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_MD5SIG, value, size)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
