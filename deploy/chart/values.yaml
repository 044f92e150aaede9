# The ranges of the default class, `public`: CIDRs, ranges (a-b) or single addresses.
# When this is empty, the chart creates no class.
addresses: []

# Announce the default class to PublicIPPeers over BGP, instead of by ARP and NDP.
bgp: false

# For a single-tenant cluster: every LoadBalancer Service that names no claim gets an address of
# the default class, which goes when the Service does.
autoClaim: false

# Traffic to the cluster's own networks never leaves as a public address. The controller finds the
# Nodes' addresses and podCIDRs, and the ServiceCIDRs, and agents find a CNI's own pod ranges. List
# any others here, in the same forms, such as the Service network before Kubernetes 1.33.
# No class hands out an address in any of them.
internalNetworks: []

# The percentage of the nodes' tables that one namespace may use: see docs/limits.md. Null means 12.
namespaceSharePercent: null

# Stop every class from handing out addresses. Set this while restoring a backup.
pauseAllocation: false

# The log format of every container: json or text.
logFormat: json

image:
  # Where you pushed the image that `cargo xtask dist` writes.
  repository: lodestone.test/lodestone
  # The image's tag. Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Where the controller finds the API server. Set the host when nothing serves the `kubernetes`
# ClusterIP, as in a cluster without kube-proxy.
apiServer:
  host: ""
  port: 6443

controller:
  # One replica leads, and the others stand by.
  replicas: 2
  priorityClassName: system-cluster-critical
  # Annotations for the controller's ServiceAccount, such as those that give it a cloud identity.
  serviceAccountAnnotations: {}
  # A `tracing` filter, such as `debug` or `info,lodestone_controller=debug`.
  logLevel: info
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  # Unless you name a memory limit, it follows from agent.maxAddresses: see docs/limits.md.
  resources:
    requests:
      cpu: 50m
      memory: 64Mi

agent:
  # auto: native XDP where the driver has it and it is free, and TC elsewhere and beside Calico.
  # xdp: the same, but XDP beside Calico too. tc: always TC.
  hook: auto
  # How many agents an upgrade replaces at a time. Traffic flows without them, but a node whose
  # agent is away takes over no address.
  maxUnavailable: 1
  # How often nodes probe each other, from 4 to 200. Null means 20. When a node is lost, its
  # addresses are dark for about twice this long: see docs/failover.md.
  probeIntervalMilliseconds: null
  # The node's address for /metrics, /healthz and /readyz. The default keeps them off the network.
  listen: 127.0.0.1:9745
  # A `tracing` filter, such as `debug` or `info,lodestone_agent=debug`.
  logLevel: info
  priorityClassName: system-node-critical
  # Sizes of the eBPF tables. Null keeps the agent's own defaults: see docs/performance.md.
  maxAddresses: null
  maxFlows: null
  # The nodes that get an agent. For a trial, add a label that only some nodes have.
  nodeSelector:
    kubernetes.io/os: linux
  # Any node that runs a pod behind a public address needs an agent, whatever its taints.
  tolerations:
    - operator: Exists
  # Unless you name a memory limit, it follows from maxAddresses and maxFlows.
  resources:
    requests:
      cpu: 50m
      memory: 128Mi

# The container runtime's hook, which holds a pod back until its outbound identity is in place.
# See docs/outbound.md.
cni:
  # Without the hook, Services still work, but no claim for outbound traffic becomes Ready.
  enabled: true
  # Lets containerd run the hook as an NRI plugin, whatever the CNI is. Set it to false where the
  # nodes' /etc is read-only, as on Talos.
  nri: true
  # Where the runtime looks for CNI plugins and their configuration. These matter only without NRI.
  binDir: /opt/cni/bin
  confDir: /etc/cni/net.d

# Other backends, each in a container beside the controller. See docs/backends.md.
provisioners:
  # The built-in provisioners to run: any of metallb, cilium, kube-vip, openelb, aws and gcp.
  builtIn: []
  # Variables and volumes for the built-in provisioners, such as a cloud's credentials.
  env: []
  volumeMounts: []
  volumes: []
  resources:
    requests:
      cpu: 5m
      memory: 16Mi
  # Containers of your own provisioners. Each mounts the volume `provisioners`, and runs as user
  # 65532.
  extraContainers: []
  # RBAC rules for the objects that your provisioners ask the controller to write.
  extraRules: []

# See docs/metrics.md. Agents can be scraped only once `agent.listen` is not on loopback.
monitoring:
  # A PodMonitor and a PrometheusRule, for the Prometheus Operator.
  prometheusOperator: false
  # A ConfigMap with the Grafana dashboard.
  dashboard: false
  # Labels for these objects, by which your Prometheus and Grafana select them.
  labels: {}

# Keeps tenants from choosing a Service's address themselves. See docs/admission.md.
admission:
  enabled: true
  # enforce: refuse. audit: admit, with a warning to the client and a note in the audit log.
  mode: enforce
  # Who may set any address. The controller always may.
  allow:
    # People who may do everything in the cluster. A ServiceAccount never counts as one.
    clusterAdmins: true
    users: []
    groups: []
    # ServiceAccounts, each as namespace/name.
    serviceAccounts: []
  # ServiceAccounts, each as namespace/name, that act for many tenants, such as Flux's or Argo CD's.
  # They may pin only addresses outside every PublicIPClass, even if `allow` covers them too.
  gitOpsServiceAccounts: []
  # More annotations to guard, for backends that the chart does not know.
  extraAnnotations:
    # Annotations whose values are addresses, separated by commas.
    addresses: []
    # Annotations whose values are anything else, such as a pool's name.
    other: []
