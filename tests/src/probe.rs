//! Real packets, from sockets inside the lab's hosts and pods.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::time::timeout;
use xtask::process::Run;

use crate::wait::{eventually, unblock};
use crate::{Family, Host, Netns, Server};

/// The default timeout, which allows several retransmissions on a busy machine.
const PATIENT: Duration = Duration::from_secs(20);
const IMPATIENT: Duration = Duration::from_secs(1);
/// A timeout that outlasts TCP's back-off after an outage.
const ENDURING: Duration = Duration::from_secs(120);
pub(crate) const DISCARD_PORT: u16 = 9;

/// A client that sends from one network namespace.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    netns: Netns,
    source: Option<SocketAddr>,
    limit: Duration,
}

/// The toolbox's answer to an HTTP request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Page {
    pub pod: String,
    /// The source address that the pod saw.
    pub client: IpAddr,
}

impl<P: Into<Netns>> From<P> for Probe {
    fn from(netns: P) -> Self {
        Self { netns: netns.into(), source: None, limit: PATIENT }
    }
}

impl Probe {
    /// Shortens the timeout to a second, for polling and for cases that expect no reply.
    pub fn impatient(self) -> Self {
        Self { limit: IMPATIENT, ..self }
    }

    pub(crate) fn enduring(self) -> Self {
        Self { limit: ENDURING, ..self }
    }

    /// Sends from this address and port.
    pub fn bound_to(self, source: SocketAddr) -> Self {
        Self { source: Some(source), ..self }
    }

    pub async fn connect(self, address: IpAddr, port: u16) -> Result<Connection> {
        let open = if address.is_ipv4() { TcpSocket::new_v4 } else { TcpSocket::new_v6 };
        let socket = self.netns.within(open)??;
        socket.set_reuseaddr(self.source.is_some())?;
        self.source.map_or(Ok(()), |source| socket.bind(source))?;
        let server = SocketAddr::new(address, port);
        let stream = self.limited(server, async { Ok(socket.connect(server).await?) }).await?;
        stream.set_nodelay(true)?;
        Ok(Connection { stream, server, probe: self })
    }

    /// Sends an HTTP GET, and returns the body if the status is 200.
    pub async fn get(self, address: IpAddr, port: u16, path: &str) -> Result<String> {
        let Connection { mut stream, server, .. } = self.connect(address, port).await?;
        self.limited(server, async {
            // HTTP/1.0 has no chunks, and its response ends with the connection.
            stream
                .write_all(format!("GET {path} HTTP/1.0\r\nHost: {server}\r\n\r\n").as_bytes())
                .await?;
            let mut response = String::new();
            stream.read_to_string(&mut response).await?;
            match response.split_once("\r\n\r\n") {
                Some((head, body)) if head.split(' ').nth(1) == Some("200") => Ok(body.to_owned()),
                _ => bail!("the response was {response:?}"),
            }
        })
        .await
    }

    /// Asks a toolbox pod for its name and for the source address that it sees.
    pub async fn page(self, address: IpAddr, port: u16) -> Result<Page> {
        let body = self.get(address, port, "/").await?;
        let (pod, client) = body.trim().split_once(' ').context("the page is not the toolbox's")?;
        Ok(Page { pod: pod.into(), client: client.parse()? })
    }

    /// Opens a UDP socket that is connected to this address and port.
    pub fn udp(self, address: IpAddr, port: u16) -> Result<UdpSocket> {
        let any: IpAddr = if address.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let source = self.source.unwrap_or((any, 0).into());
        let socket = self.netns.within(|| std::net::UdpSocket::bind(source))??;
        socket.connect((address, port))?;
        socket.set_nonblocking(true)?;
        Ok(UdpSocket::from_std(socket)?)
    }

    /// Expects a datagram back unchanged, from the address and port that it was sent to.
    pub async fn echo_udp(self, address: IpAddr, port: u16, size: usize) -> Result<()> {
        let sent = pattern(size);
        let received = self.ask(&self.udp(address, port)?, &sent).await?;
        ensure!(received == sent, "the datagram came back changed");
        Ok(())
    }

    /// Sends a datagram and returns the reply, retrying after each second of silence.
    pub async fn ask(self, socket: &UdpSocket, datagram: &[u8]) -> Result<Vec<u8>> {
        let mut answer = vec![0; datagram.len() + 64];
        self.limited(socket.peer_addr()?, async {
            loop {
                socket.send(datagram).await?;
                if let Ok(length) = timeout(IMPATIENT, socket.recv(&mut answer)).await {
                    return Ok(answer[..length?].to_vec());
                }
            }
        })
        .await
    }

    /// Connects to a [`Server`], and also returns the source address that the server saw.
    pub async fn connect_to_server(self, server: SocketAddr) -> Result<(Connection, SocketAddr)> {
        let mut connection = self.connect(server.ip(), server.port()).await?;
        let (mut reader, mut line) = (BufReader::new(&mut connection.stream), String::new());
        self.limited(server, async { Ok(reader.read_line(&mut line).await?) }).await?;
        Ok((connection, line.trim().parse()?))
    }

    /// The source that a [`Server`] sees on this socket's datagrams.
    pub async fn seen_over_udp(self, socket: &UdpSocket) -> Result<SocketAddr> {
        Ok(String::from_utf8(self.ask(socket, b"who?").await?)?.trim().parse()?)
    }

    /// Checks that `server` is reached over TCP and UDP, and sees each of `addresses` as the source
    /// in its family.
    pub async fn leaves_as(self, addresses: &[IpAddr], server: &Server) -> Result<()> {
        for &address in addresses {
            let server = server.at(Family::of(address));
            let (mut connection, over_tcp) = self.connect_to_server(server).await?;
            let over_udp = self.seen_over_udp(&self.udp(server.ip(), server.port())?).await?;
            for seen in [over_tcp.ip(), over_udp.ip()] {
                ensure!(seen == address, "{} leaves as {seen}, not {address}", self.netns);
            }
            connection.echo(20_000).await?;
        }
        Ok(())
    }

    /// Expects an answer to an ICMP echo request.
    pub async fn ping(self, address: IpAddr) -> Result<()> {
        let mut ping = self.netns.command("busybox");
        ping.args(["ping", "-c1", "-W1", &address.to_string()]);
        let tries = self.limit.as_secs();
        unblock(move || (1..tries).fold(ping.read(), |so_far, _| so_far.or_else(|_| ping.read())))
            .await
            .map(drop)
    }

    /// Opens a raw socket for an IP protocol. In IPv4, received packets start with the IP header.
    pub fn raw(self, family: Family, protocol: i32) -> Result<UdpSocket> {
        let domain = if family == Family::V4 { Domain::IPV4 } else { Domain::IPV6 };
        let open = || Socket::new(domain, Type::RAW.nonblocking(), Some(protocol.into()));
        Ok(UdpSocket::from_std(self.netns.within(open)??.into())?)
    }

    async fn limited<T>(
        self,
        server: SocketAddr,
        exchange: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let outcome = timeout(self.limit, exchange).await.context("no answer").flatten();
        outcome.with_context(|| format!("from {} to {server}", self.netns))
    }
}

/// An open TCP connection.
#[derive(Debug)]
pub struct Connection {
    stream: TcpStream,
    server: SocketAddr,
    probe: Probe,
}

impl Connection {
    /// Closes the connection with a reset. Dropping it would send a FIN.
    pub fn reset(self) {
        let socket = socket2::SockRef::from(&self.stream);
        socket.set_linger(Some(Duration::ZERO)).expect("it takes the option");
    }

    /// Sends `size` bytes to the toolbox's echo port, and expects them back unchanged.
    pub async fn echo(&mut self, size: usize) -> Result<()> {
        let sent = pattern(size);
        let mut received = vec![0; size];
        let (mut reader, mut writer) = self.stream.split();
        let exchange = async {
            tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut received))?;
            ensure!(received == sent, "the bytes came back changed");
            Ok(())
        };
        self.probe.limited(self.server, exchange).await
    }
}

/// Returns a payload whose period is prime, so that a lost or repeated segment changes it.
pub fn pattern(size: usize) -> Vec<u8> {
    (0..251).cycle().take(size).collect()
}

/// The node that answers ARP or NDP for an address on the public segment, if any does.
///
/// The request comes from `control`, so that it does not change the router's neighbour table.
pub async fn neighbour(address: IpAddr) -> Option<Host> {
    let ip = async |verb: &str| {
        let mut ip = Host::Control.command("ip");
        ip.args(["-json", "neighbour", verb, &address.to_string(), "dev", "eth0"]);
        unblock(move || ip.read()).await
    };
    ip("flush").await.expect("the neighbour table is flushed");
    let socket = Probe::from(Host::Control).udp(address, DISCARD_PORT).expect("a socket opens");
    socket.send(&[]).await.expect("a datagram is sent");

    eventually(&format!("control has resolved {address} or given up"), async || {
        let entries: Value = serde_json::from_str(&ip("show").await?)?;
        if entries[0].is_null() {
            // The kernel may discard a failed entry between two polls, so resolve it again.
            socket.send(&[]).await?;
        }
        if entries[0]["state"][0] == "FAILED" {
            return Ok(None);
        }
        let mac = entries[0]["lladdr"].as_str().with_context(|| format!("it has {entries}"))?;
        Host::with_mac(mac).map(Some).with_context(|| format!("no lab host has the MAC {mac}"))
    })
    .await
}
