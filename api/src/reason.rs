//! The reasons of conditions and Events. `docs/reasons.md` is generated from this file.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use strum::{Display, EnumMessage, EnumProperty, EnumString, IntoStaticStr, VariantArray};

/// Why an object is in its state. A variant's name is the exact text that users and programs see.
///
/// The first paragraph of a variant's doc comment says what it means, and the second, if there is
/// one, what to do. `on` lists the tables of `docs/reasons.md` that show it.
///
/// A newer controller or agent may send a reason that is not here, so objects store reasons as
/// text.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Display,
    EnumMessage,
    EnumProperty,
    EnumString,
    IntoStaticStr,
    VariantArray,
)]
#[strum(const_into_str)]
pub enum Reason {
    // Binding a claim.
    /// The claim has all its addresses.
    #[strum(props(on = "claim"))]
    Bound,
    /// The class has no free address of the claim's family. Waiting claims bind oldest first.
    ///
    /// Add addresses to the class, or reclaim Released ones.
    #[strum(props(on = "claim"))]
    Exhausted,
    /// The namespace has used its ResourceQuota of claims. A deleted claim counts while its address
    /// is Released.
    ///
    /// Reclaim the Released addresses, or raise the quota.
    #[strum(props(on = "claim"))]
    QuotaExceeded,
    /// The namespace has as many addresses as the class's `perNamespaceLimit` allows, counting
    /// Released ones.
    ///
    /// Reclaim the Released addresses, or raise the limit.
    #[strum(props(on = "claim"))]
    LimitExceeded,
    /// No limit or quota applies, and the namespace has left 16 or more addresses of this class and
    /// family Released.
    ///
    /// Reclaim them, or set the class's `perNamespaceLimit`.
    #[strum(props(on = "claim"))]
    TooManyReleased,
    /// The class's `namespaceSelector` does not match the claim's namespace.
    ///
    /// Name another class, or label the namespace so that it matches.
    #[strum(props(on = "claim"))]
    NamespaceNotAllowed,
    /// The claim names no class, and no class is the default.
    ///
    /// Set `spec.className`, or annotate one class with
    /// `publicipclass.network.cozystack.io/is-default-class=true`.
    #[strum(props(on = "claim"))]
    NoDefaultClass,
    /// More than one class is the default, so claims that name no class wait.
    ///
    /// Set `spec.className`, or keep the default annotation on one class only.
    #[strum(props(on = "claim class"))]
    SeveralDefaultClasses,
    /// The class that the claim names does not exist.
    ///
    /// Create the class, or create the claim again with another.
    #[strum(props(on = "claim"))]
    ClassNotFound,
    /// A PublicIP in `spec.publicIPNames` does not exist.
    ///
    /// Create or restore that PublicIP.
    #[strum(props(on = "claim"))]
    WaitingForPublicIP,
    /// A PublicIP in `spec.publicIPNames` is not free: for example, it is another claim's or it is
    /// Released.
    ///
    /// Reserve the PublicIP for this claim in its `spec.claimRef`.
    #[strum(props(on = "claim"))]
    PublicIPUnavailable,
    /// A PublicIP that the claim names, or that is reserved for it, belongs to another class.
    ///
    /// Create the claim again with that PublicIP's `className`.
    #[strum(props(on = "claim"))]
    ClassMismatch,
    /// An entry of `spec.publicIPNames` is not the name of a PublicIP.
    ///
    /// Create the claim again with a name such as `pip-203-0-113-130`.
    #[strum(props(on = "claim"))]
    InvalidName,
    /// The claim was made automatically for a Service that no longer exists, as happens after a
    /// restore.
    ///
    /// To keep the claim, remove its `metadata.ownerReferences`.
    #[strum(props(on = "claim"))]
    OwnerGone,
    /// The PublicIP was removed or taken from its claim by force, or its cloud no longer has the
    /// address. The claim is given no other address.
    ///
    /// Create the PublicIP again, reserved for the claim. In a cloud, recover the address or
    /// correct `spec.source.providerRef`.
    #[strum(props(on = "claim address"))]
    Lost,
    /// Another host, a node, a gateway or a Service without the claim uses the address, or the
    /// address is in the cluster's own networks. A claim that has it keeps it. A class skips it.
    ///
    /// Stop the other use, which the message names, or delete the PublicIP. On a class, add the
    /// address to `exclude`.
    #[strum(props(on = "address claim class"))]
    Conflict,

    // Attaching a claim to a workload.
    /// The workload has the claim. On a claim, the message names the workloads.
    #[strum(props(on = "claim service identity"))]
    Attached,
    /// No workload names the claim. The claim keeps its address, and no node answers for it.
    ///
    /// Name the claim in the annotation `network.cozystack.io/public-ip-claim` of a Service or a
    /// pod, or in an EgressIdentity.
    #[strum(props(on = "claim"))]
    Unattached,
    /// The claim has been deleted, and stays until no workload has it.
    ///
    /// Delete the workloads in the message, or stop them from naming the claim.
    #[strum(props(on = "claim"))]
    InUse,
    /// The workload in `spec.activeTarget` does not name the claim, or was refused. Another
    /// workload has the claim.
    ///
    /// Correct `activeTarget`, or see that workload's Events.
    #[strum(props(on = "claim"))]
    TargetMissing,
    /// The Service in the claim's `activeTarget` has a port with no ready endpoint, so the previous
    /// workload keeps the claim.
    ///
    /// Wait for the Service's pods to become ready.
    #[strum(props(on = "claim service"))]
    CutoverPending,
    /// The Service names no claim, and no class gives its namespace automatic claims.
    ///
    /// Create a claim, and name it in the annotation `network.cozystack.io/public-ip-claim`.
    #[strum(props(on = "service"))]
    NoClaim,
    /// A claim has the name that the Service's automatic claim would have, and is not automatic.
    ///
    /// Name that claim, or another, in the Service's annotation.
    #[strum(props(on = "service"))]
    AutoClaimNameTaken,
    /// Several classes give the namespace automatic claims, and none of them is the default.
    ///
    /// Create a claim of one class, and name it in the Service's annotation.
    #[strum(props(on = "service"))]
    SeveralAutoClaimClasses,
    /// The namespace has no claim of that name.
    ///
    /// Create the claim, or correct the name.
    #[strum(props(on = "service pod identity"))]
    ClaimNotFound,
    /// The claim has no address.
    ///
    /// See the reason of the claim's `Bound` condition.
    #[strum(props(on = "service pod identity"))]
    ClaimNotBound,
    /// The claim is being deleted, and takes no new workload.
    ///
    /// Name another claim.
    #[strum(props(on = "service pod identity"))]
    ClaimTerminating,
    /// Another workload has the claim.
    ///
    /// To cut over, set the claim's `spec.activeTarget`. To share it among Services and one
    /// EgressIdentity, set `spec.sharing: Shared`.
    #[strum(props(on = "service pod identity"))]
    ClaimInUse,
    /// Another Service that shares the claim has one of the same ports.
    ///
    /// Use another port, or another claim.
    #[strum(props(on = "service"))]
    PortInUse,
    /// A Service has a port from 16384 up on a claim that it shares with an EgressIdentity, which
    /// needs those ports.
    ///
    /// Use a lower port, or another claim.
    #[strum(props(on = "service identity"))]
    PortReserved,
    /// The claim has no address of the Service's IP family, or the class's backend cannot serve the
    /// Service's families.
    ///
    /// Set the claim's `family` or the Service's `ipFamilyPolicy` as the message says.
    #[strum(props(on = "service"))]
    FamilyMismatch,
    /// The Service names a claim, and its type is not `LoadBalancer`.
    ///
    /// Set `spec.type: LoadBalancer`.
    #[strum(props(on = "service"))]
    NotALoadBalancer,
    /// The Service's `loadBalancerClass` asks for another load balancer.
    ///
    /// Create the Service again with no class, or with `network.cozystack.io/lodestone`.
    #[strum(props(on = "service"))]
    OtherLoadBalancerClass,
    /// The claim is served by another backend, which ignores a Service with Lodestone's
    /// `loadBalancerClass`.
    ///
    /// Create the Service again without that class.
    #[strum(props(on = "service"))]
    OwnLoadBalancerClass,
    /// The claim is served by another backend, which serves only Services.
    ///
    /// Use a claim of a class that Lodestone's agents serve.
    #[strum(props(on = "pod identity"))]
    NoDatapath,
    /// A pod with `hostNetwork` cannot have a public address. It uses its node's address.
    ///
    /// Remove `hostNetwork`.
    #[strum(props(on = "pod"))]
    HostNetwork,
    /// A static pod cannot have a public address. It uses its node's address.
    ///
    /// Create the pod through the API server.
    #[strum(props(on = "pod"))]
    StaticPod,
    /// More than 64 Services name the claim, and this one is not attached.
    ///
    /// Name another claim.
    #[strum(props(on = "service"))]
    TooManyServices,
    /// The Services that name the claim have more than 2,048 ports in all, and this one is not
    /// attached.
    ///
    /// Use fewer ports, or give a pod the whole address.
    #[strum(props(on = "service"))]
    TooManyPorts,
    /// The Service's source ranges come to more than 10,000 networks, and it is not attached.
    ///
    /// List fewer, as CIDRs.
    #[strum(props(on = "service"))]
    TooManySourceRanges,
    /// The address has more than 10,000 endpoints over all its ports, and the rest get no traffic.
    /// A Service whose EndpointSlices list more than 100,000 endpoints and ports is not attached at
    /// all.
    ///
    /// Split the Service over several claims.
    #[strum(props(on = "service"))]
    TooManyEndpoints,
    /// An endpoint gets no traffic, because it is neither a pod of the namespace nor allowed by the
    /// class's `externalEndpoints`.
    ///
    /// Correct the EndpointSlice, or add the address to `externalEndpoints`. A pod with
    /// `hostNetwork` needs a Service with a selector.
    #[strum(props(on = "service"))]
    EndpointIgnored,
    /// The CNI serves the Service's packets, and would send them to an endpoint that Lodestone
    /// ignores. The Service is not attached.
    ///
    /// Correct the EndpointSlice, or add the address to the class's `externalEndpoints`.
    #[strum(props(on = "service"))]
    EndpointNotAllowed,
    /// The Service's source ranges admit no client of one of its families. `0.0.0.0/0` alone closes
    /// IPv6.
    ///
    /// Add a range of that family.
    #[strum(props(on = "service"))]
    NoSourceRange,
    /// The Service has the claim. Lodestone announces the address, and the CNI serves the packets.
    #[strum(props(on = "service"))]
    Delegated,
    /// The annotation `network.cozystack.io/datapath` has an unknown value, and is ignored.
    ///
    /// Set it to `cni`, or remove it.
    #[strum(props(on = "service"))]
    UnknownDatapath,
    /// Another load balancer keeps rewriting the Service's status. Traffic is served, and Lodestone
    /// stops writing the status for ten minutes.
    ///
    /// Create the Service with `loadBalancerClass: network.cozystack.io/lodestone`.
    #[strum(props(on = "service"))]
    StatusContested,
    /// The controller is about to write the annotations and labels that tell another backend the
    /// Service's address.
    #[strum(props(on = "service"))]
    Pinning,
    /// The Service has the annotations and labels that tell another backend its address. The
    /// message lists them.
    #[strum(props(on = "service"))]
    Pinned,

    // Serving an address.
    /// A packet sent now is served.
    #[strum(props(on = "claim identity"))]
    Serving,
    /// The nodes have not yet acknowledged the address, or have not yet sent its BGP route.
    ///
    /// If this lasts, check that the agents run.
    #[strum(props(on = "claim"))]
    Announcing,
    /// A port of the Service has no ready pod.
    ///
    /// Check the Service's selector and its pods.
    #[strum(props(on = "claim"))]
    NoReadyEndpoints,
    /// The CNI serves a Service with `externalTrafficPolicy: Local`, and a node that receives the
    /// address's traffic has none of its ready pods.
    ///
    /// Run a pod on that node, or set the policy to `Cluster`.
    #[strum(props(on = "claim"))]
    NoLocalEndpoints,
    /// The CNI serves the Service, whose status does not have the address yet.
    ///
    /// If this lasts, see the Service's Events: another load balancer may be rewriting the status.
    #[strum(props(on = "claim"))]
    Delegating,
    /// No node can announce the address.
    ///
    /// For L2, provide a Ready node that the class's `nodeSelector` matches, with an agent and a
    /// link on the address's network. For BGP, both the class and a peer must select a node with an
    /// agent.
    #[strum(props(on = "claim"))]
    NoEligibleNode,
    /// A pod is on a node that has no Lodestone agent. It gets no public address, and its traffic
    /// leaves from the node's.
    ///
    /// Run the agent on that node.
    #[strum(props(on = "claim pod identity"))]
    NoAgent,
    /// A node reports that it cannot fully serve the address.
    ///
    /// Follow the message, which has the node's own account of the cause and the fix.
    #[strum(props(on = "claim"))]
    NodeProblem,
    /// The address's ports, source ranges or endpoints do not fit in the namespace's share of the
    /// nodes' tables, or the tables are full. Its ports are closed, or some endpoints get no
    /// traffic.
    ///
    /// Use fewer, or raise the chart's `namespaceSharePercent` or `agent.maxAddresses` as the
    /// message says.
    #[strum(props(on = "claim"))]
    ShareExceeded,
    /// The class uses BGP, and its `peerSelector` matches no PublicIPPeer.
    ///
    /// Create a PublicIPPeer that it matches.
    #[strum(props(on = "claim"))]
    NoPeer,
    /// No node has a BGP session that carries the address's family.
    ///
    /// See why with `kubectl describe pippeer`.
    #[strum(props(on = "claim"))]
    NoSession,
    /// The class's backend has not yet reported the address in the Service's status.
    ///
    /// If this lasts, see the Service's Events.
    #[strum(props(on = "claim"))]
    AwaitingBackend,
    /// The class's backend needs the provider's ID of the address, and the PublicIP has none.
    ///
    /// Set the PublicIP's `spec.source.providerRef`.
    #[strum(props(on = "claim"))]
    NotAdopted,
    /// The claim is attached, and Lodestone's agents serve none of its addresses.
    ///
    /// Check the `provisioner` of the addresses' class.
    #[strum(props(on = "claim"))]
    NotServed,
    /// The node that answered for the address was lost, and a standby took over. The address does
    /// not move back.
    ///
    /// Find out why the node in the message was lost.
    #[strum(props(on = "claim"))]
    TakenOver,

    // EgressIdentities.
    /// The selector or a destination cannot be read. With a bad entry in `destinations`, the
    /// identity applies to every destination.
    ///
    /// Correct the field that the message names.
    #[strum(props(on = "identity"))]
    InvalidSpec,
    /// The destinations come to more than 2,048 networks, or those of the namespace to more than
    /// 8,192. The identity applies to every destination.
    ///
    /// List fewer, as CIDRs.
    #[strum(props(on = "identity"))]
    TooManyDestinations,
    /// A busy node can get more source ports.
    #[strum(props(on = "identity"))]
    Available,
    /// The address's source ports are shared out among the nodes, so a node that runs short drops
    /// new connections.
    ///
    /// Split the pods over several EgressIdentities and claims.
    #[strum(props(on = "claim identity"))]
    PortsExhausted,
    /// Some selected pods do not have this identity: they have an older one or a claim of their
    /// own, or they are static or use `hostNetwork`.
    ///
    /// If that is not intended, narrow the selectors.
    #[strum(props(on = "identity"))]
    Overridden,

    // Classes.
    /// The class hands out addresses.
    #[strum(props(on = "class"))]
    Open,
    /// Nothing overlaps: no older class has any of the class's ranges, or every pod that the
    /// identity selects has it.
    #[strum(props(on = "class identity"))]
    Disjoint,
    /// Part of the class's ranges belongs to an older class, which alone hands that part out.
    ///
    /// Remove that part from one of the classes.
    #[strum(props(on = "class"))]
    Overlapping,
    /// Some or all of the class's ranges are in the networks of pods or Services, or in the chart's
    /// `internalNetworks`. Those addresses are never handed out.
    ///
    /// Remove them from the class.
    #[strum(props(on = "class"))]
    ClusterNetwork,
    /// The class's spec has a mistake, or its provisioner refuses it. The class hands out nothing.
    ///
    /// Correct the field that the message names.
    #[strum(props(on = "class claim"))]
    InvalidClass,
    /// The class is being deleted. It hands out nothing, and goes with its last PublicIP.
    ///
    /// Use another class.
    #[strum(props(on = "class claim"))]
    ClassTerminating,
    /// Allocation is paused, so the class hands out nothing.
    ///
    /// Unset the class's `spec.paused`, or the chart's `pauseAllocation`.
    #[strum(props(on = "class claim"))]
    Paused,
    /// No agent has yet reported which addresses the network itself uses, or none is running that
    /// could check whether another host has the address.
    ///
    /// Check that the `lodestone-agent` pods run.
    #[strum(props(on = "class claim"))]
    WaitingForAgents,
    /// The class's provisioner has not answered yet.
    ///
    /// If this lasts, see the log of the provisioner's container.
    #[strum(props(on = "class claim"))]
    WaitingForProvisioner,
    /// The class's provisioner does not run beside the controller.
    ///
    /// Add it to the chart's `provisioners`.
    #[strum(props(on = "class claim"))]
    UnsupportedProvisioner,
    /// A call to the class's provisioner failed, or the backend's objects could not be written.
    ///
    /// Follow the message, or see the log of the provisioner's container.
    #[strum(props(on = "class claim"))]
    ProvisionerFailed,
    /// The class's backend cannot give a Service a chosen address, so no claim could keep one.
    ///
    /// Use another class.
    #[strum(props(on = "class claim"))]
    CannotPin,

    // Nodes.
    /// None of the node's eBPF maps is nearly full.
    #[strum(props(on = "node"))]
    HasRoom,
    /// One of the node's eBPF maps is four fifths full, or more.
    ///
    /// Raise the value that the message names.
    #[strum(props(on = "node"))]
    MapFull,
    /// The agent has found no fault of the node as a whole.
    #[strum(props(on = "node"))]
    Healthy,
    /// The agent has found a fault of the node as a whole.
    ///
    /// Follow the message, which has the cause and the fix of each fault.
    #[strum(props(on = "node"))]
    NodeFault,

    // BGP peers.
    /// Every selected node has its session.
    #[strum(props(on = "peer"))]
    Established,
    /// A node is connecting, and has had no error.
    #[strum(props(on = "peer"))]
    Connecting,
    /// A node has no session.
    ///
    /// See that node's `lastErrorReason` in `status.sessions`.
    #[strum(props(on = "peer"))]
    SessionDown,
    /// A selected node's agent does not report to the controller.
    ///
    /// Check the node and its agent.
    #[strum(props(on = "peer"))]
    AgentAway,
    /// The `nodeSelector` matches no node with an agent.
    ///
    /// Correct the selector.
    #[strum(props(on = "peer"))]
    NoNodes,
    /// The spec has a mistake, or its password cannot be read. Nodes keep the sessions that they
    /// had.
    ///
    /// Correct the field that the message names.
    #[strum(props(on = "peer"))]
    InvalidPeer,
    /// BFD with the router is not up.
    ///
    /// Turn BFD on at the router, and check the link.
    #[strum(props(on = "peer session"))]
    BFDDown,

    // BGP sessions, as agents report them.
    /// Nothing listens on the router's port, or the router has no neighbour for this node.
    ///
    /// Check `peerPort`, and the router's BGP configuration.
    #[strum(props(on = "session"))]
    ConnectionRefused,
    /// The router closed the connection.
    ///
    /// If there was no session yet, check that the router has the node as a neighbour.
    #[strum(props(on = "session"))]
    ConnectionClosed,
    /// The node has no route to the router, or the router does not answer ARP or NDP.
    ///
    /// Check `peerAddress`, and the node's routes.
    #[strum(props(on = "session"))]
    Unreachable,
    /// The node signs with a password, and the router is silent. A wrong password and a packet
    /// filter look the same on the wire.
    ///
    /// Check that the router has the same password, and that no filter is in the way.
    #[strum(props(on = "session"))]
    PasswordRejected,
    /// The node has no password, and the router is silent.
    ///
    /// Set `passwordSecretName` if the router wants a password, and check that no filter is in the
    /// way.
    #[strum(props(on = "session"))]
    NoAnswer,
    /// The router is in another AS than `peerASN` says.
    ///
    /// Correct `peerASN`.
    #[strum(props(on = "session"))]
    WrongPeerASN,
    /// The router expects the node to be in another AS.
    ///
    /// Correct `localASN`, or the router's neighbour.
    #[strum(props(on = "session"))]
    WrongLocalASN,
    /// The two sides' BGP roles do not go together, or the router requires one and gets none.
    ///
    /// Set `localRole` to the opposite of the router's role.
    #[strum(props(on = "session"))]
    RoleMismatch,
    /// The router takes no address family that the node has a next hop for.
    ///
    /// Enable IPv4 or IPv6 unicast at the router, and extended next hops if the link has no IPv4
    /// address.
    #[strum(props(on = "session"))]
    NoCommonFamily,
    /// The node has no usable link to the router.
    ///
    /// Check `peerAddress` and `interface`. A router off the node's subnets may need `multihop`.
    #[strum(props(on = "session"))]
    NoLink,
    /// No router sends IPv6 router advertisements on the peer's `interface`.
    ///
    /// Turn them on at the router, or set a link-local `peerAddress`.
    #[strum(props(on = "session"))]
    NoRouter,
    /// The node has no address that matches `sourceAddress`.
    ///
    /// Correct `sourceAddress`.
    #[strum(props(on = "session"))]
    NoSourceAddress,
    /// Another PublicIPPeer names the same router for this node.
    ///
    /// Delete one of them.
    #[strum(props(on = "session"))]
    Duplicate,
    /// The node cannot open or use a socket that the session needs.
    ///
    /// See the message, and the node's kernel log.
    #[strum(props(on = "session"))]
    SocketError,
    /// The router sent nothing for the whole hold time.
    ///
    /// Check the router and the link.
    #[strum(props(on = "session"))]
    HoldTimerExpired,
    /// The router stopped reading from the connection for eight minutes.
    ///
    /// Check the router's load and its log.
    #[strum(props(on = "session"))]
    NotReading,
    /// The router ended the session with a NOTIFICATION.
    ///
    /// Look up the code in the message, and see the router's log.
    #[strum(props(on = "session"))]
    ClosedByPeer,
    /// The router sent a message that the node refused with a NOTIFICATION.
    ///
    /// Look up the code in the message, and see the router's log.
    #[strum(props(on = "session"))]
    BadMessage,

    // Any object.
    /// The controller cannot read this version of the object, and goes on with the last one that it
    /// could.
    ///
    /// Correct the field that the message names.
    #[strum(props(on = "any"))]
    Unreadable,
    /// The API server refused one of the controller's writes. On a Service, this is usually its
    /// automatic claim, refused for quota.
    ///
    /// Follow the message, which quotes the API server.
    #[strum(props(on = "any"))]
    WriteRefused,
}

impl Reason {
    pub const fn as_str(self) -> &'static str {
        self.into_str()
    }

    /// The reason of `condition`, or `None` if this release does not know it.
    pub fn of(condition: &Condition) -> Option<Self> {
        condition.reason.parse().ok()
    }
}

/// Allows `condition.reason == Reason::Serving`.
impl PartialEq<Reason> for String {
    fn eq(&self, reason: &Reason) -> bool {
        self == reason.as_str()
    }
}

impl PartialEq<Reason> for &str {
    fn eq(&self, reason: &Reason) -> bool {
        *self == reason.as_str()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_is_compared_by_its_text_and_an_unknown_reason_matches_none() {
        let condition = |reason: &str| -> Condition {
            let time = "2027-01-01T00:00:00Z";
            let fields = serde_json::json!({"reason": reason, "lastTransitionTime": time});
            serde_json::from_value(fields).unwrap()
        };
        assert_eq!(condition("BFDDown").reason, Reason::BFDDown);
        assert_eq!(Reason::of(&condition("WaitingForPublicIP")), Some(Reason::WaitingForPublicIP));
        assert_eq!(Reason::of(&condition("FromANewerRelease")), None);
    }
}
