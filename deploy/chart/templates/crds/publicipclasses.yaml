# Generated from api/src by `REGENERATE=1 cargo xtask test unit`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: publicipclasses.network.cozystack.io
spec:
  group: network.cozystack.io
  names:
    kind: PublicIPClass
    plural: publicipclasses
    shortNames:
    - pipclass
    singular: publicipclass
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.annotations.publicipclass\.network\.cozystack\.io/is-default-class
      name: Default
      type: string
    - jsonPath: .spec.reclaimPolicy
      name: Reclaim
      type: string
    - jsonPath: .status.ipv4.bound
      name: Bound-v4
      type: integer
    - jsonPath: .status.ipv4.free
      name: Free-v4
      type: string
    - jsonPath: .status.ipv6.bound
      name: Bound-v6
      type: integer
    - jsonPath: .status.ipv6.free
      name: Free-v6
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: "A source of public addresses, like a StorageClass. Claims that name no class use the one annotated `publicipclass.network.cozystack.io/is-default-class: \"true\"`."
        properties:
          spec:
            default:
              parameters: {}
              provisioner: lodestone.cozystack.io
              reclaimPolicy: Retain
            description: Where the addresses come from, and who may have them.
            properties:
              autoClaim:
                description: "If set, each `type: LoadBalancer` Service that names no claim gets one from this class."
                nullable: true
                properties:
                  namespaceSelector:
                    description: >-
                      Selects the namespaces that get automatic claims. If it is absent, all that may
                      claim from the class do.
                    nullable: true
                    properties:
                      matchExpressions:
                        description: >-
                          matchExpressions is a list of label selector requirements. The requirements are
                          ANDed.
                        items:
                          description: >-
                            A label selector requirement is a selector that contains values, a key, and an
                            operator that relates the key and values.
                          properties:
                            key:
                              description: key is the label key that the selector applies to.
                              type: string
                            operator:
                              description: >-
                                operator represents a key's relationship to a set of values. Valid operators
                                are In, NotIn, Exists and DoesNotExist.
                              type: string
                            values:
                              description: >-
                                values is an array of string values. If the operator is In or NotIn, the values
                                array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                array must be empty. This array is replaced during a strategic merge patch.
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                        type: array
                      matchLabels:
                        additionalProperties:
                          type: string
                        description: >-
                          matchLabels is a map of {key,value} pairs. A single {key,value} in the
                          matchLabels map is equivalent to an element of matchExpressions, whose key field is
                          "key", the operator is "In", and the values array contains only "value". The
                          requirements are ANDed.
                        type: object
                    type: object
                type: object
              namespaceSelector:
                description: Selects the namespaces that may claim from this class. If it is absent, all may.
                nullable: true
                properties:
                  matchExpressions:
                    description: >-
                      matchExpressions is a list of label selector requirements. The requirements are
                      ANDed.
                    items:
                      description: >-
                        A label selector requirement is a selector that contains values, a key, and an
                        operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: >-
                            operator represents a key's relationship to a set of values. Valid operators
                            are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: >-
                            values is an array of string values. If the operator is In or NotIn, the values
                            array must be non-empty. If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: >-
                      matchLabels is a map of {key,value} pairs. A single {key,value} in the
                      matchLabels map is equivalent to an element of matchExpressions, whose key field is
                      "key", the operator is "In", and the values array contains only "value". The
                      requirements are ANDed.
                    type: object
                type: object
              parameters:
                default: {}
                description: The provisioner's settings.
                properties:
                  addresses:
                    description: "The addresses to hand out: CIDRs (`203.0.113.128/25`), ranges (`192.0.2.10-192.0.2.20`) and single addresses, in either family. Removing an entry does not affect PublicIPs that already exist."
                    items:
                      type: string
                    maxItems: 1024
                    type: array
                  bgp:
                    description: >-
                      If set, the addresses are announced to PublicIPPeers over BGP. Write `{}` for
                      the defaults.
                    nullable: true
                    properties:
                      aggregates:
                        description: >-
                          Wider routes to announce as well. A node announces an aggregate while it
                          announces any address within it.
                        items:
                          properties:
                            communities:
                              description: "The BGP communities of the route: standard ones (`64500:100`), large ones (`64500:1:2`), or the names `no-export`, `no-advertise`, `no-export-subconfed`, `no-peer`, `blackhole` and `graceful-shutdown`."
                              items:
                                maxLength: 256
                                type: string
                              maxItems: 64
                              type: array
                            localPref:
                              description: The local preference, which only iBGP peers get. The default is 100.
                              format: int64
                              maximum: 4294967295.0
                              minimum: 0.0
                              nullable: true
                              type: integer
                            prefix:
                              description: The route's prefix, as a CIDR.
                              maxLength: 64
                              type: string
                          required:
                          - prefix
                          type: object
                        maxItems: 64
                        type: array
                      communities:
                        description: "The BGP communities of the route: standard ones (`64500:100`), large ones (`64500:1:2`), or the names `no-export`, `no-advertise`, `no-export-subconfed`, `no-peer`, `blackhole` and `graceful-shutdown`."
                        items:
                          maxLength: 256
                          type: string
                        maxItems: 64
                        type: array
                      fabricFiltersSources:
                        description: >-
                          Set this if routers accept an address as a source only from nodes that announce
                          it. Other nodes then send their packets through one of those nodes.
                        type: boolean
                      localPref:
                        description: The local preference, which only iBGP peers get. The default is 100.
                        format: int64
                        maximum: 4294967295.0
                        minimum: 0.0
                        nullable: true
                        type: integer
                      peerSelector:
                        description: >-
                          Selects the PublicIPPeers that the addresses are announced to. If it is absent,
                          they are announced to all.
                        nullable: true
                        properties:
                          matchExpressions:
                            description: >-
                              matchExpressions is a list of label selector requirements. The requirements are
                              ANDed.
                            items:
                              description: >-
                                A label selector requirement is a selector that contains values, a key, and an
                                operator that relates the key and values.
                              properties:
                                key:
                                  description: key is the label key that the selector applies to.
                                  type: string
                                operator:
                                  description: >-
                                    operator represents a key's relationship to a set of values. Valid operators
                                    are In, NotIn, Exists and DoesNotExist.
                                  type: string
                                values:
                                  description: >-
                                    values is an array of string values. If the operator is In or NotIn, the values
                                    array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                    array must be empty. This array is replaced during a strategic merge patch.
                                  items:
                                    type: string
                                  type: array
                              required:
                              - key
                              - operator
                              type: object
                            type: array
                          matchLabels:
                            additionalProperties:
                              type: string
                            description: >-
                              matchLabels is a map of {key,value} pairs. A single {key,value} in the
                              matchLabels map is equivalent to an element of matchExpressions, whose key field is
                              "key", the operator is "In", and the values array contains only "value". The
                              requirements are ANDed.
                            type: object
                        type: object
                    type: object
                  exclude:
                    description: Parts of `addresses` that are never handed out, written in the same forms.
                    items:
                      type: string
                    maxItems: 1024
                    type: array
                  externalEndpoints:
                    description: >-
                      The addresses outside the cluster that hand-written EndpointSlices may name,
                      written like `addresses`. Such an endpoint sees the public address as its client,
                      and its connections end when the address moves to another node. This cannot be
                      used with `bgp`.
                    items:
                      type: string
                    maxItems: 1024
                    type: array
                  fastPath:
                    description: >-
                      If true, a connection that the CNI has admitted skips the node's network stack.
                      A new NetworkPolicy then takes up to a second longer to stop it.
                    type: boolean
                  l2:
                    description: >-
                      Settings for announcing the addresses with ARP and NDP. That is on unless `bgp`
                      is set and this is not.
                    nullable: true
                    properties:
                      gateways:
                        description: >-
                          The router's addresses, at most one of each family, for interfaces that have no
                          default route.
                        items:
                          maxLength: 64
                          type: string
                        maxItems: 2
                        type: array
                      interfaces:
                        description: >-
                          The names of the interfaces to answer ARP and NDP on. If it is empty, a node
                          uses the interface whose subnet has the address, or else the one with the default
                          route.
                        items:
                          maxLength: 15
                          minLength: 1
                          type: string
                        maxItems: 16
                        type: array
                      tunnel:
                        description: >-
                          If true, nodes on the class's segment pass packets to each other through the
                          tunnel, for every class. They do so anyway when they find that the switch filters
                          by source address.
                        type: boolean
                    type: object
                  nodeSelector:
                    description: Selects the nodes that may announce the addresses. If it is absent, all may.
                    nullable: true
                    properties:
                      matchExpressions:
                        description: >-
                          matchExpressions is a list of label selector requirements. The requirements are
                          ANDed.
                        items:
                          description: >-
                            A label selector requirement is a selector that contains values, a key, and an
                            operator that relates the key and values.
                          properties:
                            key:
                              description: key is the label key that the selector applies to.
                              type: string
                            operator:
                              description: >-
                                operator represents a key's relationship to a set of values. Valid operators
                                are In, NotIn, Exists and DoesNotExist.
                              type: string
                            values:
                              description: >-
                                values is an array of string values. If the operator is In or NotIn, the values
                                array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                array must be empty. This array is replaced during a strategic merge patch.
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                        type: array
                      matchLabels:
                        additionalProperties:
                          type: string
                        description: >-
                          matchLabels is a map of {key,value} pairs. A single {key,value} in the
                          matchLabels map is equivalent to an element of matchExpressions, whose key field is
                          "key", the operator is "In", and the values array contains only "value". The
                          requirements are ANDed.
                        type: object
                    type: object
                  options:
                    additionalProperties:
                      type: string
                    description: >-
                      Settings for a provisioner other than Lodestone's own, such as a cloud's
                      `region`.
                    type: object
                type: object
              paused:
                description: >-
                  If true, the class hands out no addresses. Reserved and restored PublicIPs
                  still bind to their claims.
                type: boolean
              perNamespaceLimit:
                description: >-
                  The most addresses that one namespace may have from this class. Addresses that
                  it left Released count too.
                nullable: true
                properties:
                  ipv4:
                    description: The limit on IPv4 addresses. If it is absent, there is no limit.
                    format: uint32
                    minimum: 0.0
                    nullable: true
                    type: integer
                  ipv6:
                    description: The limit on IPv6 addresses. If it is absent, there is no limit.
                    format: uint32
                    minimum: 0.0
                    nullable: true
                    type: integer
                type: object
              provisioner:
                default: lodestone.cozystack.io
                description: >-
                  The backend that announces the addresses and serves their traffic.
                  `lodestone.cozystack.io` is Lodestone's own agents. Any other provisioner must run beside the
                  controller. This field cannot be changed.
                maxLength: 253
                type: string
                x-kubernetes-validations:
                - message: provisioner cannot be changed
                  rule: self == oldSelf
              reclaimPolicy:
                default: Retain
                description: The reclaim policy that new PublicIPs start with.
                enum:
                - Retain
                - Delete
                type: string
            type: object
          status:
            description: How full the class is, and whether it works.
            nullable: true
            properties:
              backendCidrs:
                description: >-
                  For a class of another provisioner, the addresses that its backend was last
                  given.
                items:
                  type: string
                type: array
              cidrs:
                description: "All the class's addresses as canonical CIDRs: its ranges without `exclude`, and any of its PublicIPs outside them."
                items:
                  type: string
                type: array
              conditions:
                description: "`Ready` is true when the class can hand out addresses. `Overlapping` is true when part of its ranges belongs to an older class or to the cluster's own networks."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed. If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              ipv4:
                description: How many IPv4 addresses are in each state.
                nullable: true
                properties:
                  bound:
                    description: The number of addresses that are bound to a claim.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  free:
                    description: The number of addresses that any claim can have, as decimal text.
                    type: string
                  released:
                    description: The number of addresses whose claim is gone, and that have not been reclaimed.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  reserved:
                    description: The number of addresses that are reserved for a particular claim.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  total:
                    description: >-
                      The number of usable addresses. It is decimal text, because an IPv6 range can
                      outgrow 64 bits.
                    type: string
                required:
                - bound
                - free
                - released
                - reserved
                - total
                type: object
              ipv6:
                description: How many IPv6 addresses are in each state.
                nullable: true
                properties:
                  bound:
                    description: The number of addresses that are bound to a claim.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  free:
                    description: The number of addresses that any claim can have, as decimal text.
                    type: string
                  released:
                    description: The number of addresses whose claim is gone, and that have not been reclaimed.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  reserved:
                    description: The number of addresses that are reserved for a particular claim.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  total:
                    description: >-
                      The number of usable addresses. It is decimal text, because an IPv6 range can
                      outgrow 64 bits.
                    type: string
                required:
                - bound
                - free
                - released
                - reserved
                - total
                type: object
              recentlyFreed:
                description: >-
                  The last 1,024 addresses that returned to the range, oldest first. They are
                  handed out again only when no other is free.
                items:
                  type: string
                type: array
            type: object
        title: PublicIPClass
        type: object
    served: true
    storage: true
    subresources:
      status: {}
