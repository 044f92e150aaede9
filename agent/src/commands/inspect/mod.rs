//! `inspect`: reads a node's state from the pinned maps, outside the running agent. There is no
//! network endpoint, so only those who may run a command in the agent's pod can see it.

mod flows;
mod wire;

use std::io;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use lodestone_ebpf::{AddressEntry, DropReason, Ip};
use lodestone_inspect::{Counts, Traffic};

use crate::datapath::{self, Counters};
use crate::host::{Host, netlink};
use crate::pods;

#[derive(clap::Subcommand)]
pub enum Topic {
    /// The counters of each address, and the drops.
    Traffic,
    /// The translations of an address.
    Flows {
        address: IpAddr,
        /// Only those of this public port.
        #[arg(long)]
        port: Option<u16>,
        #[command(flatten)]
        pods: pods::PodOptions,
    },
    /// The links' MTUs, and who answers ARP or NDP for these addresses.
    Wire {
        /// Ask on this link. Repeat it for more.
        #[arg(long = "link")]
        links: Vec<String>,
        addresses: Vec<IpAddr>,
    },
}

impl Topic {
    pub fn print(self, pin_dir: &Path) -> Result<()> {
        let (maps, out) = (datapath::maps_dir(pin_dir), io::BufWriter::new(io::stdout()));
        Ok(match self {
            Self::Traffic => serde_json::to_writer(out, &traffic(&maps)?),
            Self::Flows { address, port, pods } => serde_json::to_writer(
                out,
                &flows::of(&maps, address, port, &pods.sandboxes(&host()?))?,
            ),
            Self::Wire { links, addresses } => {
                serde_json::to_writer(out, &wire::probe(&host()?, &links, &addresses)?)
            }
        }?)
    }
}

#[tokio::main(flavor = "current_thread")]
async fn host() -> Result<Host> {
    netlink::read_once().await
}

fn traffic(maps: &Path) -> Result<Traffic> {
    let (counters, mut traffic) = (Counters::open(maps)?, Traffic::default());
    for (ip, address) in datapath::entries::<Ip, AddressEntry>(maps, "ADDRESSES")? {
        let Some(public) = address.public() else { continue };
        let lodestone_ebpf::Traffic {
            in_packets,
            in_bytes,
            out_packets,
            out_bytes,
            dropped_packets,
            ..
        } = counters.traffic(public.counters)?;
        let counts = Counts { in_packets, in_bytes, out_packets, out_bytes, dropped_packets };
        traffic.addresses.extend((counts != Counts::default()).then(|| (ip.into(), counts)));
    }
    for reason in DropReason::ALL {
        traffic.drops.insert(reason.label().into(), counters.drops(*reason)?);
    }
    Ok(traffic)
}
