//! `verify`: a server that tells each client the source address that it saw, and that client.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::Result;

const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Subcommand)]
pub enum Role {
    Serve {
        port: u16,
    },
    /// Prints the answer, or nothing if there is none.
    Call {
        server: SocketAddr,
    },
}

impl Role {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Serve { port } => {
                let everywhere: [SocketAddr; 2] =
                    [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
                let listener = TcpListener::bind(&everywhere[..])?;
                loop {
                    // A client that has hung up must not stop the server.
                    _ = listener.accept().and_then(|(mut stream, caller)| {
                        write!(stream, "{}", caller.ip().to_canonical())
                    });
                }
            }
            Self::Call { server } => {
                _ = TcpStream::connect_timeout(&server, TIMEOUT).and_then(|stream| {
                    stream.set_read_timeout(Some(TIMEOUT))?;
                    io::copy(&mut stream.take(64), &mut io::stdout())
                });
                Ok(())
            }
        }
    }
}
