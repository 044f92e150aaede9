//! What agents are told of one address, and whether it is served yet.
//!
//! An attached address goes out twice: first its ports, and then, once the nodes have them and
//! the election is recorded on the PublicIP, its holder.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use lodestone_api::Reason;
use lodestone_api::address::IpFamily;
use lodestone_api::condition::READY;
use lodestone_api::{PortBlocks, PortGrant, PublicIP, PublicIPClaim, Target};
use lodestone_failover::succession::{self, is_lost};
use lodestone_proto::agent as proto;
use lodestone_proto::limits::Load;

use super::announce::Announcing;
use super::attach::{self, Attachments};
use super::elect::{self, Elected, Election};
use super::fleet::Fleet;
use super::routes::{self, Fitted, Route, Routes};
use super::shares::Draw;
use super::{Cause, blocks, delegated, pod};
use crate::index::{Identity, Index, Port, PublicIPExt};
use crate::object::Key;

pub struct Plan {
    pub address: Arc<proto::Address>,
    /// Absent while it is held and silent.
    pub serving: Option<Serving>,
}

#[derive(Default)]
pub struct Serving {
    pub workloads: Vec<Target>,
    /// Agents hear of these two once the PublicIP's status has them, so a new leader finds the same.
    pub elected: Option<Elected>,
    pub blocks: Option<PortBlocks>,
    /// Why a packet sent now might not be served.
    pub unready: Option<Cause>,
    pub draw: Draw,
    /// Why some of its endpoints get no traffic.
    pub shortage: Option<Cause>,
    /// A takeover that this plan is the first to follow.
    pub takeover: Option<Cause>,
    /// The nodes whose acknowledgements would change this plan.
    pub awaited: BTreeSet<String>,
    /// The revision that nodes must have to count towards readiness. Endpoints that come and go
    /// do not raise it, so they cause no writes.
    pub milestone: u64,
    /// The revision that first had the present holder and standbys.
    pub listed: u64,
    /// Some of the nodes that announce it over BGP.
    pub announcers: Vec<String>,
    /// The revision that nodes must have before it is announced over BGP.
    pub routed_since: Option<u64>,
    staged: u64,
    /// Each port of the attached Services, and whether it has a ready endpoint.
    ports: BTreeMap<Port, bool>,
    /// Those of them that the CNI serves.
    delegated: Vec<Port>,
    /// The EgressIdentity that has it, and its generation.
    identity: Option<(Key, Option<i64>)>,
}

impl Serving {
    /// The holder first.
    pub fn attracting(&self) -> impl Iterator<Item = &String> {
        let holder = self.elected.as_ref().map(|elected| &elected.holder);
        holder.into_iter().chain(self.announcers.iter().filter(move |node| Some(*node) != holder))
    }
}

impl Plan {
    pub fn draw(&self) -> Option<&Draw> {
        Some(&self.serving.as_ref()?.draw)
    }

    pub fn identity(&self) -> Option<&Key> {
        Some(&self.serving.as_ref()?.identity.as_ref()?.0)
    }

    /// The nodes that get their first port blocks once the PublicIP's status has them.
    pub fn unsaved_first_grants(&self) -> impl Iterator<Item = &String> {
        let blocks = self.serving.iter().flat_map(|serving| &serving.blocks);
        let nodes = blocks.flat_map(|blocks| &blocks.granted).map(|grant| &grant.node);
        nodes.filter(|node| !has_grant(&self.address, node))
    }
}

fn is_announced(address: &proto::Address) -> bool {
    address.routed.as_ref().is_some_and(|routed| routed.announce)
}

fn has_grant(address: &proto::Address, node: &str) -> bool {
    address.grants.iter().any(|grant| grant.node == node)
}

/// `revision` is the one that agents will get this plan in.
pub fn plan(index: &Index, fleet: &Fleet, ip: IpAddr, revision: u64) -> Option<Plan> {
    let public_ip = index.public_ips.get(&ip)?;
    let class = &public_ip.spec.class_name;
    if index.is_foreign(class) {
        return None;
    }
    let claim = index.claim_of(public_ip);
    let name = claim.map(|claim| Key::of(&claim.metadata).to_string()).unwrap_or_default();
    let mut address = proto::Address { ip: ip.to_string(), claim: name, ..Default::default() };
    let serving = claim.and_then(|claim| {
        Planner { index, fleet, ip, public_ip, claim, revision }.serve(&mut address)
    });
    // Nodes drop the packets of a silent address, which must not cut off its rightful user.
    let is_anothers = index.is_the_clusters(ip)
        || (public_ip.spec.claim_ref.is_none() || !index.classes.contains_key(class))
            && index.is_used_elsewhere(ip);
    (serving.is_some() || !is_anothers).then(|| Plan { address: Arc::new(address), serving })
}

struct Planner<'a> {
    index: &'a Index,
    fleet: &'a Fleet,
    ip: IpAddr,
    public_ip: &'a PublicIP,
    claim: &'a PublicIPClaim,
    revision: u64,
}

impl<'a> Planner<'a> {
    fn serve(&self, address: &mut proto::Address) -> Option<Serving> {
        let Self { index, fleet, ip, revision, .. } = *self;
        let family = IpFamily::of(ip);
        let mut attachments = attach::resolve(index, self.claim);
        attachments
            .attached
            .retain(|each| each.service().is_none_or(|s| s.families.contains(&family)));
        if attachments.attached.is_empty() || !attachments.addresses.contains(&ip) {
            return None;
        }
        let namespace = Key::of(&self.claim.metadata).namespace;
        let drawn = fleet.plans.get(&ip).and_then(Plan::draw).map(|draw| draw.load);
        let room = fleet.shares.room(&index.settings, &namespace, drawn.unwrap_or_default());
        let Fitted { routes, refusal, shortage } = routes::fit(index, &attachments, family, &room);
        address.ports = routes::for_agents(&routes, family);
        let load = routes::load(&address.ports).minus(Load::RESERVED);
        let short_of_pool = refusal.as_ref().or(shortage.as_ref()).map(|_| room.is_pool_short);
        let attached = routes.iter().filter(|(_, route)| route.attached);
        let delegated = routes.iter().filter(|(_, route)| route.is_delegated());
        let mut plan = Serving {
            workloads: attachments.attached.iter().map(|workload| workload.target()).collect(),
            ports: attached.map(|(port, route)| (*port, route.is_served(index))).collect(),
            delegated: delegated.map(|(port, _)| *port).collect(),
            draw: Draw { namespace, load, short_of_pool },
            shortage,
            ..Serving::default()
        };
        // The nodes of the pods that leave as the address.
        let mut senders = BTreeSet::new();
        if let Some(pod) = attachments.pod() {
            address.pod = Some(proto::OneToOnePod { uid: pod.uid.clone(), node: pod.node.clone() });
            senders.insert(&pod.node);
        } else if let Some(identity) = attachments.identity() {
            senders = self.share_ports(identity, &mut plan, address);
        }
        let serving = routes.values().flat_map(|route| route.serving_nodes(index));
        let serving: BTreeSet<_> = serving.chain(senders.iter().copied()).collect();

        let preferred = routes::preferred_nodes(index, &routes);
        let class = &self.public_ip.spec.class_name;
        address.fast_path = index.classes.get(class).is_some_and(|c| c.spec.parameters.fast_path);
        let policy = fleet.speakers.policies.get(class);
        // Parameters that cannot be used are no reason to give up a holder.
        let replaces_l2 = |policy: &proto::RoutePolicy| {
            index.classes[class].spec.parameters.l2.is_none()
                && !(policy.is_faulty && self.public_ip.holder().is_some())
        };
        if !policy.is_some_and(replaces_l2) {
            address.l2 = Some(self.attract(&mut plan, &serving, &preferred));
        }
        let announcing = policy.map(|policy| Announcing { index, fleet, ip, policy });
        let is_wanted = !senders.is_empty() || !routes::wait_for_local_pods(index, &routes);
        address.routed = (announcing.as_ref())
            .map(|bgp| bgp.plan(&mut plan, &serving, is_wanted.then_some(&preferred), revision));
        plan.milestone = match fleet.plans.get(&ip) {
            Some(old) => self.unchanged_milestone(old, &plan, address).unwrap_or(revision),
            // The last leader saw it acknowledged, and the nodes' maps outlive leaders.
            None if revision == 1 && self.was_ready(&attachments) => 0,
            None => revision,
        };
        plan.unready =
            refusal.or(self.check(&mut plan, address, &routes, &serving, &senders).err());
        if let Some((bgp, routed)) = announcing.zip(address.routed.as_ref()) {
            let unrouted = bgp.check(&mut plan, routed).err();
            plan.unready = plan.unready.take().or(unrouted);
        }
        Some(plan)
    }

    /// Returns the nodes that have the identity's pods.
    fn share_ports(
        &self,
        identity: &Identity,
        plan: &mut Serving,
        address: &mut proto::Address,
    ) -> BTreeSet<&'a String> {
        let nodes = self.index.nodes_using(&identity.key());
        let recorded = self.public_ip.port_blocks();
        plan.identity = Some((identity.key(), identity.object.metadata.generation));
        plan.blocks =
            Some(blocks::grant(recorded, &nodes, |node| self.fleet.demand(self.ip, node)));
        let grants = recorded.into_iter().flat_map(|blocks| blocks.granted.iter().cloned());
        address.grants =
            grants.map(|PortGrant { node, blocks }| proto::PortGrant { node, blocks }).collect();
        nodes
    }

    /// Holds the election, and returns what agents are told of the last one to be recorded.
    fn attract(
        &self,
        plan: &mut Serving,
        serving: &BTreeSet<&String>,
        preferred: &BTreeSet<&String>,
    ) -> proto::L2 {
        let Self { index, fleet, ip, public_ip, revision, .. } = *self;
        let old_plan = fleet.plans.get(&ip);
        let old = old_plan.and_then(|plan| plan.serving.as_ref());
        let old_l2 = old_plan.and_then(|plan| plan.address.l2.as_ref());
        let class = &public_ip.spec.class_name;
        let named = index.classes.get(class).and_then(|class| class.spec.parameters.l2.as_ref());
        let named = named.map_or(&[][..], |l2| &l2.interfaces);
        let mut gateways = index.pools.get(class).into_iter().flat_map(|pool| &pool.gateways);
        let gateway = gateways.find(|gateway| gateway.is_ipv4() == ip.is_ipv4());
        let recorded = Elected::recorded(public_ip);
        let l2 = proto::L2 {
            interfaces: self.interfaces(named, old_l2),
            gateway: gateway.map(IpAddr::to_string).unwrap_or_default(),
            ..recorded.as_ref().map(Elected::for_agents).unwrap_or_default()
        };
        let same_links = old_l2.is_some_and(|old| old.interfaces == l2.interfaces);
        plan.staged = old.filter(|_| same_links).map_or(revision, |old| old.staged);
        plan.listed = old.filter(|_| old_l2 == Some(&l2)).map_or(revision, |old| old.listed);

        // Nodes take over by the recorded list, and not by one that is yet to be written.
        let succeeded = recorded.clone().map(|elected| elected.succeeded(index));
        let pending = old.map_or(recorded.clone(), |old| old.elected.clone());
        let is_news = |heir: &&Elected| pending.as_ref().is_some_and(|p| p.holder != heir.holder);
        let change = recorded.as_ref().zip(succeeded.as_ref().filter(is_news));
        plan.takeover =
            change.filter(|(lost, heir)| lost.holder != heir.holder).map(|(lost, heir)| {
                let (life, lost, heir) = (lost.failover.holder_life, &lost.holder, &heir.holder);
                let message = format!(
                    "Node {heir} took over {ip} when node {lost} was lost, in its life {life}."
                );
                Cause::new(Reason::TakenOver, message)
            });
        let incumbent =
            if succeeded == recorded { pending.map(|p| p.succeeded(index)) } else { succeeded };
        let staged = plan.staged;
        (plan.elected, plan.awaited) =
            Election { index, fleet, ip, class, interfaces: named, serving, preferred, staged }
                .run(incumbent);
        l2
    }

    /// The node that answers by `l2`, as far as the controller knows.
    fn attracting<'l>(&self, l2: Option<&'l proto::L2>) -> Option<&'l str> {
        succession::holder(l2?, |node| self.index.life(node))
    }

    /// The old milestone, unless nodes need something new to serve the address. To record a
    /// takeover is nothing new.
    fn unchanged_milestone(
        &self,
        old: &Plan,
        plan: &Serving,
        address: &proto::Address,
    ) -> Option<u64> {
        let (was, before) = (old.serving.as_ref()?, &old.address);
        let [old_l2, new_l2] = [before.l2.as_ref(), address.l2.as_ref()]
            .map(|l2| (self.attracting(l2), l2.map(|l2| &l2.interfaces)));
        let same = (&was.workloads, &was.ports, &was.delegated, &was.identity)
            == (&plan.workloads, &plan.ports, &plan.delegated, &plan.identity)
            && (old_l2, &before.pod) == (new_l2, &address.pod)
            && is_announced(before) == is_announced(address)
            && address.grants.iter().all(|grant| has_grant(before, &grant.node));
        same.then_some(was.milestone)
    }

    /// The class's links. If an edit names none that the holder has hooked, the holder's present
    /// link is added, so that it answers until the address has moved.
    fn interfaces(&self, named: &[String], old: Option<&proto::L2>) -> Vec<String> {
        let present = self.public_ip.holder().filter(|_| !named.is_empty()).and_then(|holder| {
            let options = [named, old.map_or(&[], |old| &old.interfaces), &[]].into_iter();
            options
                .filter_map(|names| elect::link(self.index, holder, self.ip, names))
                .find(|link| link.is_hooked())
        });
        let extra = present.map(|link| &link.reported.name).filter(|name| !named.contains(name));
        named.iter().chain(extra).cloned().collect()
    }

    fn was_ready(&self, attachments: &Attachments) -> bool {
        let recorded = self.claim.attachments();
        self.claim.is(READY)
            && attachments.attached.iter().all(|workload| recorded.contains(&workload.attachment()))
    }

    /// Finds what keeps the address from being served, and adds the nodes that it waits for.
    fn check(
        &self,
        plan: &mut Serving,
        address: &proto::Address,
        routes: &Routes,
        serving: &BTreeSet<&String>,
        senders: &BTreeSet<&String>,
    ) -> Result<(), Cause> {
        let Self { index, fleet, ip, .. } = *self;
        let holder = self.attracting(address.l2.as_ref());
        let matters = |node: &String| {
            fleet.answers(index, node) || serving.contains(node) || Some(node.as_str()) == holder
        };
        if let Some((node, problem)) = fleet.problems(ip).find(|(node, _)| matters(node)) {
            return Err(Cause::new(
                Reason::NodeProblem,
                format!("Node {node}, for {ip}: {problem}"),
            ));
        }
        // A standby that we hear would tell us if the holder were lost.
        let mut standbys = plan.elected.iter().flat_map(|elected| &elected.failover.standbys);
        let is_watched = standbys.any(|standby| fleet.is_connected(&standby.node));
        let is_up = |node: &str| {
            !is_lost(index.life(node))
                && (is_watched || index.is_ready(node) || fleet.is_connected(node))
        };
        let uses_l2 = address.l2.is_some();
        if uses_l2
            && plan.awaited.is_empty()
            && !plan.elected.as_ref().is_some_and(|e| is_up(&e.holder))
        {
            let message = format!(
                "No node can attract {ip}. It needs a Ready node that the class's nodeSelector \
                 allows, with a running agent and a link on its network: see kubectl get pipnode."
            );
            return Err(Cause::new(Reason::NoEligibleNode, message));
        }
        self.check_workloads(plan, routes, senders)?;
        let lags = |node: &str| fleet.acked(node) < plan.milestone;
        let nodes = || serving.iter().map(|node| node.as_str()).chain(holder);
        plan.awaited.extend(nodes().filter(|node| lags(node)).map(String::from));
        // A node whose agent is away is not waited for, unless a port or the pods have no other.
        let stranded = |route: &Route| {
            route.attached
                && !route.is_delegated()
                && route.ready().all(|node| node.is_some_and(|n| lags(n)))
        };
        let announced = !uses_l2 || holder.is_some_and(|node| !lags(node) && is_up(node));
        if !announced
            || nodes().any(|node| lags(node) && fleet.answers(index, node))
            || routes.values().any(stranded)
            || !senders.is_empty() && senders.iter().all(|node| lags(node))
            || plan.blocks.is_some() && senders.iter().any(|node| !has_grant(address, node))
        {
            let message =
                "It waits for nodes to acknowledge it. If this lasts, check their agents.";
            return Err(Cause::new(Reason::Announcing, message));
        }
        let attracting = holder.into_iter().chain(plan.announcers.iter().map(String::as_str));
        delegated::check_served(routes, ip, &Vec::from_iter(attracting))
    }

    fn check_workloads(
        &self,
        plan: &Serving,
        routes: &Routes,
        senders: &BTreeSet<&String>,
    ) -> Result<(), Cause> {
        if let Some(node) = senders.iter().find(|node| !self.index.has_agent(node)) {
            return Err(pod::no_agent(node));
        }
        if plan.blocks.as_ref().is_some_and(|blocks| blocks.granted.len() < senders.len()) {
            return Err(blocks::exhausted(self.ip));
        }
        let Some((port, _)) = plan.ports.iter().find(|(_, served)| !**served) else {
            return Ok(());
        };
        Err(match routes[port].ready().flatten().next() {
            Some(node) => Cause::new(
                Reason::NoAgent,
                format!("Port {port} has its pod on node {node}. Run Lodestone's agent there."),
            ),
            None => Cause::new(
                Reason::NoReadyEndpoints,
                format!("Port {port} has no ready pod. Check the Service's selector and pods."),
            ),
        })
    }
}
