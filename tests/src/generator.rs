//! A bounded stream of datagrams, for measuring between real machines.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use etherparse::PacketBuilder;
use lodestone_agent::host::packet_socket::Sender;
use macaddr::MacAddr6;
use xtask::process::{Run, command};

const PKTGEN: &str = "/proc/thread-self/net/pktgen";
pub const FIRST_PORT: u16 = 20_000;

#[derive(clap::Args)]
pub struct Stream {
    /// The link to send on
    #[arg(long)]
    pub link: String,
    /// The MAC of the node under test
    #[arg(long)]
    pub mac: MacAddr6,
    /// This machine's address
    #[arg(long)]
    pub from: IpAddr,
    /// The Service's address and UDP port
    #[arg(long)]
    pub to: SocketAddr,
    /// How many flows, each with a source port of its own
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(1..=45_000))]
    pub flows: u16,
    /// The size of a frame in bytes. pktgen makes IPv6 frames at least 78 bytes
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(64..=9000))]
    pub size: u16,
    /// Packets a second
    #[arg(long, default_value_t = 200_000, value_parser = clap::value_parser!(u32).range(1..))]
    pub rate: u32,
    /// Packets in all
    #[arg(long, default_value_t = 2_000_000, value_parser = clap::value_parser!(u32).range(1..))]
    pub count: u32,
}

#[derive(Debug, PartialEq)]
pub enum Generator {
    Pktgen,
    PacketSocket,
}

impl Stream {
    pub fn send(&self) -> Result<Generator> {
        // modprobe fails if the kernel has no pktgen, and a packet socket is used instead.
        command("modprobe").arg("pktgen").read().ok();
        if Path::new(PKTGEN).exists() {
            self.by_pktgen().map(|()| Generator::Pktgen)
        } else {
            self.by_socket().map(|()| Generator::PacketSocket)
        }
    }

    fn by_pktgen(&self) -> Result<()> {
        let Self { link, mac, from, to, flows, size, rate, count } = self;
        let tell = |file: &str, line: &str| {
            fs::write(Path::new(PKTGEN).join(file), format!("{line}\n"))
                .with_context(|| format!("pktgen refuses `{line}`"))
        };
        let addresses = match (from, to.ip()) {
            (IpAddr::V4(_), IpAddr::V4(to)) => format!("src_min {from}\nsrc_max {from}\ndst {to}"),
            (IpAddr::V6(_), IpAddr::V6(to)) => format!("src6 {from}\ndst6 {to}"),
            _ => bail!("--from and --to must be of one family"),
        };
        let (last, port) = (FIRST_PORT + flows - 1, to.port());
        let settings = format!(
            "count {count}\nratep {rate}\npkt_size {size}\nclone_skb 0\ndst_mac {mac}\n{addresses}\n\
             udp_src_min {FIRST_PORT}\nudp_src_max {}\nudp_dst_min {port}\nudp_dst_max {port}\n\
             flag UDPCSUM",
            // pktgen excludes the maximum port, unless it equals the minimum.
            if *flows == 1 { last } else { last + 1 }
        );
        tell("kpktgend_0", &format!("add_device {link}"))?;
        let sent = settings.lines().try_for_each(|line| tell(link, line));
        let sent = sent.and_then(|()| tell("pgctrl", "start"));
        tell("kpktgend_0", "rem_device_all").and(sent)
    }

    pub fn by_socket(&self) -> Result<()> {
        let shown = command("ip").args(["-json", "link", "show", "dev", &self.link]).read()?;
        let link = &serde_json::from_str::<serde_json::Value>(&shown)?[0];
        let index = link["ifindex"].as_u64().context("the link has no index")? as u32;
        let own: MacAddr6 = link["address"].as_str().context("the link has no MAC")?.parse()?;
        let frame = |port| {
            let ethernet = PacketBuilder::ethernet2(own.into_array(), self.mac.into_array());
            let ip = match (self.from, self.to.ip()) {
                (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 32),
                (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 32),
                _ => bail!("--from and --to must be of one family"),
            };
            let (builder, mut frame) = (ip.udp(port, self.to.port()), Vec::new());
            let payload = vec![0; usize::from(self.size) - builder.size(0)];
            Ok(builder.write(&mut frame, &payload).map(|()| frame)?)
        };
        let frames = (FIRST_PORT..).take(self.flows.into()).map(frame);
        let (frames, socket) = (frames.collect::<Result<Vec<_>>>()?, Sender::new()?);
        let start = Instant::now();
        for (number, frame) in (0..self.count).zip(frames.iter().cycle()) {
            let due = Duration::from_secs(number.into()) / self.rate;
            std::thread::sleep(due.saturating_sub(start.elapsed()));
            socket.send(index, frame)?;
        }
        Ok(())
    }
}
