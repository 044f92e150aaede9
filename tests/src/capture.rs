//! Packet captures with tcpdump, which show what a link really carried.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;
use std::process::{Child, ChildStderr, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use etherparse::{Icmpv6Type, LaxNetSlice, LaxSlicedPacket, TransportSlice};
use rustix::process::{Pid, Signal, kill_process};
use xtask::lab::state_dir;

use crate::{Host, Netns, eventually};

/// A running capture of the frames that arrive on a network namespace's `eth0`.
pub struct Capture {
    tcpdump: Child,
    messages: BufReader<ChildStderr>,
    file: PathBuf,
}

#[derive(Clone, Debug)]
pub struct CapturedFrame {
    pub at: SystemTime,
    /// The lab host that sent the frame, judged by its source MAC.
    pub sender: Option<Host>,
    /// The source address. For ARP and neighbour advertisements, the address that is announced.
    pub source: IpAddr,
    pub source_port: Option<u16>,
}

impl Capture {
    /// Starts tcpdump with `filter`, and returns once it is listening.
    pub fn start(netns: impl Into<Netns>, filter: &str) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let file = state_dir().join(format!("{}.pcap", NEXT.fetch_add(1, Ordering::Relaxed)));
        let mut tcpdump = netns.into().command("tcpdump");
        tcpdump.args(["-ieth0", "-Qin", "-p", "-s128", "-B16384", "--immediate-mode", "-Uw-"]);
        tcpdump.arg(filter).stdout(File::create(&file).expect("the capture's file opens"));
        let mut tcpdump = tcpdump.stderr(Stdio::piped()).spawn().expect("tcpdump starts");
        let mut messages = BufReader::new(tcpdump.stderr.take().expect("it is piped"));
        let mut line = String::new();
        messages.read_line(&mut line).expect("tcpdump speaks");
        assert!(line.contains("listening on"), "{line}");
        Self { tcpdump, messages, file }
    }

    /// Captures the gratuitous ARP and unsolicited neighbour advertisements that reach the router.
    pub fn of_announcements() -> Self {
        let filter = "(arp and arp[14:4] = arp[24:4]) or (dst host ff02::1 and ip6[40] = 136)";
        Self::start(Host::Router, filter)
    }

    pub fn frames(&self) -> Vec<CapturedFrame> {
        const FILE_HEADER: usize = 24;
        let bytes = fs::read(&self.file).expect("the capture's file is there");
        let (mut rest, mut frames) = (bytes.get(FILE_HEADER..).unwrap_or_default(), Vec::new());
        while let Some((header, tail)) = rest.split_first_chunk::<16>()
            && let [seconds, micros, length, _] = header.as_chunks::<4>().0
            && let Some((frame, tail)) = tail.split_at_checked(u32::from_ne_bytes(*length) as usize)
        {
            let [seconds, micros] = [*seconds, *micros].map(u32::from_ne_bytes);
            let at = SystemTime::UNIX_EPOCH + Duration::new(seconds.into(), micros * 1000);
            frames.push(CapturedFrame::parse(at, frame).expect("a captured frame is IP or ARP"));
            rest = tail;
        }
        frames
    }

    /// Waits for a frame, and returns the first that is `wanted`.
    pub async fn until(
        &self,
        what: &str,
        wanted: impl Fn(&CapturedFrame) -> bool,
    ) -> CapturedFrame {
        eventually(&format!("the capture has {what}"), async || {
            let frames = self.frames();
            let sources = sources(&frames);
            frames.into_iter().find(&wanted).with_context(|| format!("it has {sources:?}"))
        })
        .await
    }

    /// Ends the capture. Panics if tcpdump missed a frame, because scenarios use captures to prove
    /// that a packet was never sent.
    pub fn finish(mut self) -> Vec<CapturedFrame> {
        let mut stop = || {
            kill_process(Pid::from_child(&self.tcpdump), Signal::INT)?;
            let mut summary = String::new();
            self.messages.read_to_string(&mut summary)?;
            ensure!(summary.contains("\n0 packets dropped by kernel"), "{summary}");
            Ok(())
        };
        stop().expect("the capture is complete");
        self.frames()
    }

    /// Ends the capture, and returns each source address that it saw.
    pub fn sources(self) -> Vec<IpAddr> {
        sources(&self.finish()).into_iter().collect()
    }
}

fn sources(frames: &[CapturedFrame]) -> BTreeSet<IpAddr> {
    frames.iter().map(|frame| frame.source).collect()
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.tcpdump.kill().and_then(|()| self.tcpdump.wait()).ok();
    }
}

impl CapturedFrame {
    fn parse(at: SystemTime, bytes: &[u8]) -> Option<Self> {
        let packet = LaxSlicedPacket::from_ethernet(bytes).ok()?;
        let mac: Vec<_> = bytes[6..12].iter().map(|octet| format!("{octet:02x}")).collect();
        let mut source: IpAddr = match packet.net? {
            LaxNetSlice::Ipv4(ip) => ip.header().source_addr().into(),
            LaxNetSlice::Ipv6(ip) => ip.header().source_addr().into(),
            LaxNetSlice::Arp(arp) => (*arp.sender_protocol_addr().first_chunk::<4>()?).into(),
        };
        let mut source_port = None;
        match packet.transport {
            Some(TransportSlice::Tcp(tcp)) => source_port = Some(tcp.source_port()),
            Some(TransportSlice::Udp(udp)) => source_port = Some(udp.source_port()),
            Some(TransportSlice::Icmpv6(icmp))
                if matches!(icmp.icmp_type(), Icmpv6Type::NeighborAdvertisement(_)) =>
            {
                source = Ipv6Addr::from(*icmp.payload().first_chunk::<16>()?).into();
            }
            _ => {}
        }
        Some(Self { at, sender: Host::with_mac(&mac.join(":")), source, source_port })
    }
}
