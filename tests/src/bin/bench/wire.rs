//! A generator and a counter on the lab's switch, and nodes' CPU time between them.
//!
//! ```text
//! socket ─▶ generator ─▶ feeder: XDP switch ─▶ port ─▶ eth0: NAPI thread, measured
//!       count, or on to another node ◀─ XDP switch, on a thread of its own ◀─┘
//! ```

use std::ffi::CString;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use aya::maps::{Array, HashMap, PerCpuArray};
use aya::programs::{SchedClassifier, TcAttachType, Xdp, XdpMode};
use lodestone_agent::host::packet_socket::Sender;
use lodestone_tests::{Host, Netns};
use rustix::thread::{CpuSet, sched_setaffinity};
use xtask::process::Run;

use crate::frames::{Pattern, mac};
use crate::napi::{self, Threads};

/// The frames in one burst, which must fit in a veth's ring.
pub const BURST: u32 = 192;
const BURST_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Load {
    /// The nodes whose CPU time counts.
    pub nodes: Vec<Host>,
    /// Makes the frame with this number.
    pub frame: Box<dyn Fn(u32) -> Vec<u8> + Sync>,
    /// The pattern that each frame must match when it leaves the nodes.
    pub expected: Pattern,
}

pub struct Wire {
    // The threads are dropped before the programs, because detaching XDP removes the NAPI instance.
    uplinks: Vec<(Host, Threads)>,
    _ports: Vec<Threads>,
    programs: Ebpf,
    socket: Sender,
    generator: u32,
}

impl Wire {
    pub fn attach(nodes: &[Host]) -> Result<Self> {
        Host::Switch.ip("link add generator type veth peer name feeder\n\
             link set generator addrgenmode none up\nlink set feeder addrgenmode none up")?;
        let index = |link: &str| -> Result<u32> {
            let file = format!("/sys/class/net/{link}/ifindex");
            Ok(Host::Switch.command("cat").arg(file).read()?.trim().parse()?)
        };
        let mut programs = load_rig()?;
        set_pattern(&mut programs, &[[0xff; _]; 2])?;
        let mut ports: HashMap<_, [u8; 6], u32> =
            HashMap::try_from(programs.map_mut("PORTS").context("PORTS")?)?;
        for &node in nodes {
            ports.insert(&mac(node), &index(&node.to_string())?, 0)?;
        }
        let switch: &mut Xdp = programs.program_mut("switch").context("switch")?.try_into()?;
        switch.load()?;
        for link in nodes.iter().map(Host::to_string).chain(["feeder".into()]) {
            Host::Switch.within(|| {
                switch.attach(&CString::new(&*link).expect("a name has no NUL"), XdpMode::Driver)
            })??;
        }
        let uplink = |node: &Host| Ok((*node, Threads::start(*node, "eth0")?));
        let port = |node: &Host| Threads::start(Host::Switch, &node.to_string());
        Ok(Self {
            uplinks: nodes.iter().map(uplink).collect::<Result<_>>()?,
            _ports: nodes.iter().map(port).collect::<Result<_>>()?,
            programs,
            socket: Host::Switch.within(Sender::new)??,
            generator: index("generator")?,
        })
    }

    /// Counts the expected frames as they enter each node's stack, after any program of its own.
    pub fn sink_in_nodes(&mut self) -> Result<()> {
        let nodes = self.uplinks.iter().map(|(node, _)| Netns::from(*node));
        attach_to_ingress(&mut self.programs, "sink", nodes)
    }

    /// Makes these pods send every packet straight back.
    pub fn reflect_in(&mut self, pods: impl IntoIterator<Item = Netns>) -> Result<()> {
        attach_to_ingress(&mut self.programs, "reflect", pods)
    }

    /// Sends the frames of these bursts. Returns nanoseconds for each that came back right.
    pub fn cost(&mut self, load: &Load, bursts: impl Iterator<Item = u32> + Send) -> Result<f64> {
        set_pattern(&mut self.programs, &load.expected)?;
        let measured = || self.uplinks.iter().filter(|(node, _)| load.nodes.contains(node));
        let cpu = || measured().map(|(_, threads)| threads.nanoseconds()).sum::<Result<u64>>();
        let (cpu_before, before) = (cpu()?, self.arrived()?);
        std::thread::scope(|scope| scope.spawn(|| self.generate(load, bursts)).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok((cpu()? - cpu_before) as f64 / (self.arrived()? - before) as f64)
    }

    fn generate(&self, load: &Load, bursts: impl Iterator<Item = u32> + Send) -> Result<()> {
        let mut core = CpuSet::new();
        core.set(napi::core()?);
        sched_setaffinity(None, &core)?;
        let mut short_bursts = 0;
        for burst in bursts {
            let frames: Vec<_> = (burst * BURST..).take(BURST as usize).map(&load.frame).collect();
            let (before, deadline) = (self.arrived()?, Instant::now() + BURST_TIMEOUT);
            frames.iter().try_for_each(|frame| self.socket.send(self.generator, frame))?;
            let mut arrived = 0;
            while arrived < BURST.into() && Instant::now() < deadline {
                // The sleep outlasts a burst, so that waking up does not interrupt it.
                std::thread::sleep(Duration::from_micros(900));
                arrived = self.arrived()? - before;
            }
            short_bursts += u32::from(arrived < BURST.into());
            let nodes = &load.nodes;
            ensure!(short_bursts < 10, "{nodes:?} lose packets: {arrived} of {BURST} arrived");
        }
        Ok(())
    }

    fn arrived(&self) -> Result<u64> {
        let counts =
            PerCpuArray::<_, u64>::try_from(self.programs.map("ARRIVED").context("ARRIVED")?)?;
        Ok(counts.get(&0, 0)?.iter().sum())
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        if let Err(error) = Host::Switch.ip("link delete generator") {
            eprintln!("warning: {error:#}");
        }
    }
}

/// Attaches an empty XDP program until the result is dropped. A veth with any XDP program copies
/// each frame that it receives, which a NIC does not, so this separates the lab's cost from
/// Lodestone's.
pub fn pass_all_in_xdp(node: Host) -> Result<Ebpf> {
    let mut programs = load_rig()?;
    let pass: &mut Xdp = programs.program_mut("pass").context("pass")?.try_into()?;
    pass.load()?;
    node.within(|| pass.attach(c"eth0", XdpMode::Driver))??;
    Ok(programs)
}

fn load_rig() -> Result<Ebpf> {
    Ok(Ebpf::load(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/bench_rig.o")))?)
}

fn attach_to_ingress(
    programs: &mut Ebpf,
    name: &'static str,
    namespaces: impl IntoIterator<Item = Netns>,
) -> Result<()> {
    let program: &mut SchedClassifier = programs.program_mut(name).context(name)?.try_into()?;
    program.load()?;
    for netns in namespaces {
        netns.within(|| program.attach(c"eth0", TcAttachType::Ingress))??;
    }
    Ok(())
}

fn set_pattern(programs: &mut Ebpf, pattern: &Pattern) -> Result<()> {
    Ok(Array::<_, Pattern>::try_from(programs.map_mut("EXPECTED").context("EXPECTED")?)?
        .set(0, pattern, 0)?)
}
