//! One round of probes, and what its answers mean.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use lodestone_ebpf::Mac;
use tokio::sync::oneshot;

use crate::host::HostLink;
use crate::host::prober::{Answers, Prober, Target};

const REPEATS: usize = 3;

#[derive(Clone, Default)]
pub struct Batch {
    pause: Duration,
    /// Each target, with its link's MAC and how often to ask.
    probes: BTreeMap<Target, (Mac, usize)>,
    /// The node's own addresses among them. Whoever answers for one of those is a proxy that
    /// answers for everything, as some hosters' routers do.
    controls: BTreeSet<Target>,
}

impl Batch {
    /// `pause` is the time between an address's probes, and after the last.
    pub fn new(pause: Duration) -> Self {
        Self { pause, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.probes.is_empty()
    }

    pub fn add(&mut self, link: &HostLink, ip: IpAddr, is_repeated: bool) {
        let own = link.addresses.iter().map(|own| own.addr());
        let control = own.into_iter().find(|own| own.is_ipv4() == ip.is_ipv4() && *own != ip);
        self.controls.extend(control.map(|own| (link.index, own)));
        for ip in control.into_iter().chain([ip]) {
            let (_, times) = self.probes.entry((link.index, ip)).or_insert((link.mac, 1));
            *times = if is_repeated { REPEATS } else { *times };
        }
    }

    pub fn start(&self) -> oneshot::Receiver<io::Result<Answers>> {
        let (batch, (sender, answers)) = (self.clone(), oneshot::channel());
        tokio::task::spawn_blocking(move || match Prober::open() {
            // Closing the sockets is slow, so the answers are sent first.
            Ok(mut prober) => sender.send(batch.run(&mut prober)),
            Err(error) => sender.send(Err(error)),
        });
        answers
    }

    fn run(&self, prober: &mut Prober) -> io::Result<Answers> {
        for round in 0..REPEATS {
            let end = Instant::now() + self.pause;
            for (target, (mac, _)) in self.probes.iter().filter(|(_, (_, times))| round < *times) {
                prober.ask(*target, *mac)?;
            }
            prober.listen_until(end);
        }
        prober.listen_until(Instant::now() + self.pause);
        Ok(std::mem::take(&mut prober.answers))
    }

    /// Each address that another host has, with that host's MAC, and each that has been silent for
    /// repeated probes.
    pub fn rivals(
        &self,
        answers: &Answers,
        is_a_node: impl Fn(Mac) -> bool,
    ) -> impl Iterator<Item = (IpAddr, Option<Mac>)> {
        let proxies = self.controls.iter().filter_map(|control| answers.get(control));
        let proxies = BTreeSet::from_iter(proxies.flatten());
        answers.iter().filter(|(target, _)| !self.controls.contains(target)).filter_map(
            move |(target, macs)| {
                let is_a_rival = |mac: &&Mac| !proxies.contains(mac) && !is_a_node(**mac);
                let rival = macs.iter().find(is_a_rival).copied();
                (rival.is_some() || self.probes[target].1 == REPEATS).then_some((target.1, rival))
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_node_nor_a_router_that_answers_for_everything_is_a_rival() {
        let [node, router, host] = [1, 2, 3].map(|last| Mac::new([2, 0, 0, 0, 0, last]));
        let ip = |last| IpAddr::from([192, 0, 2, last]);
        let addresses = ["192.0.2.2/24".parse().unwrap()].into();
        let (link, mut batch) =
            (HostLink { index: 7, addresses, ..HostLink::default() }, Batch::default());
        [10, 11, 12].into_iter().for_each(|last| batch.add(&link, ip(last), true));
        let rivals = |of_the_control: &[Mac]| {
            let all = [(2, of_the_control), (10, &[router]), (11, &[node]), (12, &[router, host])];
            let answers =
                all.map(|(last, macs)| ((7, ip(last)), macs.iter().copied().collect())).into();
            Vec::from_iter(batch.rivals(&answers, |mac| mac == node).map(|(_, rival)| rival))
        };
        assert_eq!(rivals(&[]), [Some(router), None, Some(router)]);
        assert_eq!(rivals(&[router]), [None, None, Some(host)]);
    }
}
