//! A server beyond the router that tells each client which source address it sees.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::Result;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};
use tokio::task::JoinSet;

use crate::{Capture, Family, Host, Netns};

const PORT: u16 = 7000;

/// Each server has its own addresses on the host `client`, so a capture of them shows only one
/// scenario's packets.
///
/// Over TCP the server sends a line with the peer's address and port, and then echoes. Over UDP it
/// replies with that line.
pub struct Server {
    addresses: [IpAddr; 2],
    _tasks: JoinSet<io::Result<()>>,
}

impl Server {
    pub fn outside() -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(100);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let addresses = [format!("198.51.100.{number}"), format!("2001:db8:100::{number}")];
        // The IPv6 address is deprecated, so that the client never picks it as a source.
        Netns::from(Host::Client).ip(&format!(
            "address replace {}/24 dev eth0\naddress replace {}/64 dev eth0 preferred_lft 0 nodad",
            addresses[0], addresses[1]
        ));
        let addresses = addresses.map(|address| address.parse().expect("a valid address"));
        let mut tasks = JoinSet::new();
        for address in addresses {
            let (tcp, udp) = listen(SocketAddr::new(address, PORT)).expect("the server listens");
            tasks.spawn(accept(tcp));
            tasks.spawn(answer(udp));
        }
        Self { addresses, _tasks: tasks }
    }

    pub fn at(&self, family: Family) -> SocketAddr {
        SocketAddr::new(self.addresses[family as usize], PORT)
    }

    /// Records every packet for this server as it reaches the router.
    pub fn capture(&self) -> Capture {
        Capture::start(Host::Router, &self.filter())
    }

    /// Returns a tcpdump filter for packets to this server, other than neighbour discovery.
    pub fn filter(&self) -> String {
        let [v4, v6] = self.addresses;
        format!("ip dst host {v4} or (dst host {v6} and not (icmp6 and ip6[40] >= 133))")
    }
}

fn listen(address: SocketAddr) -> Result<(TcpListener, UdpSocket)> {
    let open = if address.is_ipv4() { TcpSocket::new_v4 } else { TcpSocket::new_v6 };
    let tcp = Host::Client.within(open)??;
    tcp.set_reuseaddr(true)?;
    tcp.bind(address)?;
    let udp = Host::Client.within(|| std::net::UdpSocket::bind(address))??;
    udp.set_nonblocking(true)?;
    Ok((tcp.listen(4096)?, UdpSocket::from_std(udp)?))
}

async fn accept(listener: TcpListener) -> io::Result<()> {
    loop {
        let (stream, peer) = listener.accept().await?;
        tokio::spawn(greet_and_echo(stream, peer));
    }
}

async fn greet_and_echo(mut stream: TcpStream, peer: SocketAddr) -> io::Result<u64> {
    stream.set_nodelay(true)?;
    stream.write_all(format!("{peer}\n").as_bytes()).await?;
    let (mut reader, mut writer) = stream.split();
    tokio::io::copy(&mut reader, &mut writer).await
}

async fn answer(socket: UdpSocket) -> io::Result<()> {
    loop {
        let (_, peer) = socket.recv_from(&mut [0; 64]).await?;
        // Sending fails if the source was forged and has no route.
        socket.send_to(format!("{peer}\n").as_bytes(), peer).await.ok();
    }
}
