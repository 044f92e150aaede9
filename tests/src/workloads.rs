//! One workload of each kind that an address can be attached to, and connections through them all.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::{join_all, try_join_all};

use crate::manifest::{HTTP, TCP_ECHO, TOOLBOX_HTTP, UDP_ECHO, identity, load_balancer, toolbox};
use crate::{
    Class, Connection, Family, Host, Namespace, Netns, Probe, RunningPod, Server, UdpStream,
};

const DATAGRAM_INTERVAL: Duration = Duration::from_millis(10);
const BETWEEN_ROUNDS: Duration = Duration::from_millis(500);

/// A pod and the addresses of its claim, IPv4 first.
pub struct Attached {
    pub pod: RunningPod,
    pub addresses: Vec<IpAddr>,
}

impl Attached {
    /// Waits for the toolbox and the claim that are both called `name`.
    pub async fn until_ready(namespace: &Namespace, name: &str) -> Self {
        let pod = namespace.until_running(name).await.remove(0);
        Self { pod, addresses: namespace.until_ready(name).await }
    }
}

pub struct Workloads {
    /// The pod behind a Service, which selects every pod that is labelled `serves: web`.
    pub web: Attached,
    /// The pod that has its addresses whole, by one-to-one NAT.
    pub one_to_one: Attached,
    /// The pod whose outbound traffic has the addresses of an EgressIdentity.
    pub egress: Attached,
    pub server: Server,
}

impl Workloads {
    pub async fn on(node: Host, namespace: &Namespace, class: &Class) -> Self {
        for name in ["web", "one-to-one", "egress"] {
            namespace.create(class.claim(name)).await;
        }
        let service = load_balancer("web").claiming("web");
        let selector = serde_json::json!({"selector": {"app": null, "serves": "web"}});
        namespace.create(service.spec(selector)).await;
        namespace.create(identity("egress")).await;
        // Without a CPU request, a pod starves while the kernel verifies the agents' programs.
        let request = serde_json::json!({"resources": {"requests": {"cpu": "50m"}}});
        let pod = |name| toolbox(name).on(node).container(request.clone());
        namespace.create(pod("web").pods_labelled("serves", "web")).await;
        namespace.create(pod("one-to-one").claiming("one-to-one")).await;
        namespace.create(pod("egress")).await;
        Self {
            web: Attached::until_ready(namespace, "web").await,
            one_to_one: Attached::until_ready(namespace, "one-to-one").await,
            egress: Attached::until_ready(namespace, "egress").await,
            server: Server::outside(),
        }
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        [&self.web, &self.one_to_one, &self.egress].map(|one| one.addresses.clone()).concat()
    }

    /// Checks that a new connection of each kind and family works, and that each end sees the right
    /// source address.
    pub async fn serves(&self) -> Result<()> {
        for family in Family::BOTH {
            for (one, port) in [(&self.web, HTTP), (&self.one_to_one, TOOLBOX_HTTP)] {
                let address = one.addresses[family as usize];
                let seen = Probe::from(Host::Client).page(address, port).await?.client;
                ensure!(seen == Host::Client.address(family), "{address} saw {seen}");
            }
        }
        for one in [&self.one_to_one, &self.egress] {
            Probe::from(&one.pod).leaves_as(&one.addresses, &self.server).await?;
        }
        Ok(())
    }

    /// Opens `count` TCP connections, spread over both families and four paths: to the Service, to
    /// and from the whole address, and from the identity.
    pub async fn open_connections(&self, count: usize) -> OpenConnections {
        let client = Probe::from(Host::Client).enduring();
        let [one_to_one, egress] = [&self.one_to_one, &self.egress]
            .map(|one| Probe::from(Netns::from(&one.pod)).enduring());
        let open = async |number: usize| {
            let family = Family::BOTH[number / 4 % 2];
            match number % 4 {
                0 => client.connect(self.web.addresses[family as usize], TCP_ECHO).await,
                1 => client.connect(self.one_to_one.addresses[family as usize], TCP_ECHO).await,
                2 => Ok(one_to_one.connect_to_server(self.server.at(family)).await?.0),
                _ => Ok(egress.connect_to_server(self.server.at(family)).await?.0),
            }
        };
        let mut connections = Vec::new();
        for number in 0..count {
            connections.push(open(number).await.expect("a connection opens"));
        }
        let targets = [&self.web, &self.one_to_one].map(|one| one.addresses.clone()).concat();
        let start =
            |address| UdpStream::start(SocketAddr::new(address, UDP_ECHO), DATAGRAM_INTERVAL);
        OpenConnections { connections, udp_streams: join_all(targets.into_iter().map(start)).await }
    }
}

/// Open TCP connections, and a UDP stream to each address that accepts inbound traffic.
pub struct OpenConnections {
    connections: Vec<Connection>,
    udp_streams: Vec<UdpStream>,
}

impl OpenConnections {
    /// Uses every connection during `event` and once after it, and panics if one breaks.
    pub async fn survive<T>(&mut self, what: &str, event: impl Future<Output = T>) -> T {
        xtask::progress::step(what);
        let is_over = std::cell::Cell::new(false);
        let traffic = async {
            loop {
                let is_last = is_over.get();
                let round = try_join_all(self.connections.iter_mut().map(|one| one.echo(64)));
                round.await.unwrap_or_else(|error| panic!("{what}: a connection broke: {error:#}"));
                if is_last {
                    break;
                }
                tokio::time::sleep(BETWEEN_ROUNDS).await;
            }
        };
        let event = async {
            let outcome = event.await;
            is_over.set(true);
            outcome
        };
        tokio::join!(event, traffic).0
    }

    /// Like [`Self::survive`], and also panics if a datagram is lost or duplicated.
    pub async fn survive_without_loss<T>(
        &mut self,
        what: &str,
        event: impl Future<Output = T>,
    ) -> T {
        let marks = join_all(self.udp_streams.iter().map(UdpStream::mark)).await;
        let outcome = self.survive(what, event).await;
        let records =
            self.udp_streams.iter().zip(marks).map(|(udp_stream, mark)| udp_stream.since(mark));
        let records = join_all(records).await;
        let is_whole = records.iter().all(|record| record.lost + record.duplicated == 0);
        assert!(is_whole, "{what}: {records:#?}");
        outcome
    }
}
