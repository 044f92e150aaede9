//! The workload of lab scenarios. In both families it answers HTTP on 8080 with
//! `<pod name> <client address>`, echoes UDP on 8081 and echoes TCP on 8082.

use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};
use tokio::signal::unix::{SignalKind, signal};

const BACKLOG: u32 = 4096;

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let hostname = std::fs::read_to_string("/proc/sys/kernel/hostname")?;
    let pod: &'static str = hostname.leak().trim();

    // A container's first process ignores every signal that it does not handle.
    let mut terminate = signal(SignalKind::terminate())?;
    let udp = UdpSocket::bind(any_address(8081)).await?;
    let tcp = listen(8082)?;
    // HTTP listens last, so that a passed readiness probe means that all three ports are open.
    let http = listen(8080)?;
    println!("{pod} serves HTTP on 8080, UDP echo on 8081 and TCP echo on 8082");

    tokio::spawn(echo_datagrams(udp));
    tokio::spawn(serve(tcp, echo_stream));
    tokio::spawn(serve(http, move |stream| answer_request(stream, pod)));
    terminate.recv().await;
    Ok(())
}

fn any_address(port: u16) -> SocketAddr {
    (Ipv6Addr::UNSPECIFIED, port).into()
}

fn listen(port: u16) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v6()?;
    socket.set_reuseaddr(true)?;
    socket.bind(any_address(port))?;
    socket.listen(BACKLOG)
}

async fn serve<F>(listener: TcpListener, handle: impl Fn(TcpStream) -> F)
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(handle(stream))),
            Err(error) => {
                eprintln!("cannot accept a connection: {error}");
                // The likely cause is a lack of file descriptors, so let some connections close.
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn answer_request(mut stream: TcpStream, pod: &str) -> io::Result<()> {
    let client = stream.peer_addr()?.ip().to_canonical();
    // Closing with the request unread would reset the connection.
    let mut lines = BufReader::new(&mut stream).lines();
    while lines.next_line().await?.is_some_and(|line| !line.is_empty()) {}

    let body = format!("{pod} {client}\n");
    let head = "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nConnection: close";
    let response = format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stream.write_all(response.as_bytes()).await
}

async fn echo_stream(mut stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut reader, mut writer) = stream.split();
    tokio::io::copy(&mut reader, &mut writer).await.map(drop)
}

async fn echo_datagrams(socket: UdpSocket) {
    let mut buffer = vec![0; usize::from(u16::MAX)];
    loop {
        let echoed = match socket.recv_from(&mut buffer).await {
            Ok((length, client)) => socket.send_to(&buffer[..length], client).await,
            Err(error) => Err(error),
        };
        if let Err(error) = echoed {
            eprintln!("cannot echo a datagram: {error}");
        }
    }
}
