# Generated from api/src by `REGENERATE=1 cargo xtask test unit`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: publicippeers.network.cozystack.io
spec:
  group: network.cozystack.io
  names:
    kind: PublicIPPeer
    plural: publicippeers
    shortNames:
    - pippeer
    singular: publicippeer
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.peerAddress
      name: Address
      type: string
    - jsonPath: .spec.peerASN
      name: ASN
      type: integer
    - jsonPath: .status.established
      name: Established
      type: integer
    - jsonPath: .status.selectedNodes
      name: Nodes
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A BGP neighbour. Each selected node connects to it and announces the attached
          addresses of the classes that have `parameters.bgp`. Nodes never install its
          routes.
        properties:
          spec:
            description: The router, and how nodes connect to it.
            properties:
              bfd:
                description: If set, single-hop BFD is on. Write `{}` for the defaults.
                nullable: true
                properties:
                  intervalMilliseconds:
                    default: 300
                    description: >-
                      The time between BFD packets, in both directions. The router's interval is used
                      if it is longer.
                    format: uint16
                    maximum: 60000.0
                    minimum: 10.0
                    type: integer
                  multiplier:
                    default: 3
                    description: How many BFD packets the router may miss before it withdraws the node's routes.
                    format: uint16
                    maximum: 255.0
                    minimum: 2.0
                    type: integer
                type: object
              holdTimeSeconds:
                default: 30
                description: >-
                  The hold time to offer the router. Keepalives are sent at a third of the hold
                  time that both agree on.
                format: uint16
                maximum: 65535.0
                minimum: 3.0
                type: integer
              interface:
                description: >-
                  The interface that the router is on. If there is no `peerAddress`, the node
                  finds the router by its IPv6 router advertisements.
                maxLength: 15
                minLength: 1
                nullable: true
                type: string
              localASN:
                description: The nodes' AS number. If it equals `peerASN`, the session is iBGP.
                format: int64
                maximum: 4294967294.0
                minimum: 1.0
                type: integer
              localRole:
                description: >-
                  The nodes' role in an eBGP session (RFC 9234). It is `Customer` if the router's
                  is provider. If it is absent, no role is offered.
                enum:
                - Provider
                - RouteServer
                - RouteServerClient
                - Customer
                - Peer
                - null
                nullable: true
                type: string
              multihop:
                description: If true, an eBGP router may be outside the node's subnets.
                type: boolean
              nodeSelector:
                description: Selects the nodes that connect to the router. If it is absent, all do.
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
              passwordSecretName:
                description: >-
                  The name of a Secret in Lodestone's namespace. Its key `password` signs the
                  connection with TCP MD5.
                maxLength: 253
                minLength: 1
                nullable: true
                type: string
              peerASN:
                description: The router's AS number.
                format: int64
                maximum: 4294967294.0
                minimum: 1.0
                type: integer
              peerAddress:
                description: >-
                  The router's IPv4 or IPv6 address. One session carries the routes of both
                  families.
                maxLength: 64
                nullable: true
                type: string
              peerPort:
                default: 179
                description: The router's TCP port.
                format: uint16
                maximum: 65535.0
                minimum: 1.0
                type: integer
              restartTimeSeconds:
                default: 120
                description: >-
                  How long the router keeps a node's routes while its agent is down. A value of 0
                  turns graceful restart off.
                format: uint16
                maximum: 4095.0
                minimum: 0.0
                type: integer
              sourceAddress:
                description: >-
                  The address to connect from, or a CIDR that contains one address of each node.
                  If it is absent, the node's routes decide.
                maxLength: 64
                nullable: true
                type: string
            required:
            - localASN
            - peerASN
            type: object
            x-kubernetes-validations:
            - message: set peerAddress, or interface for unnumbered peering
              rule: has(self.peerAddress) || has(self.interface)
            - message: multihop goes with neither bfd nor interface
              rule: "!(has(self.multihop) && self.multihop && (has(self.bfd) || has(self.interface)))"
            - message: localRole is only for eBGP
              rule: "!has(self.localRole) || self.localASN != self.peerASN"
          status:
            description: The state of each node's session with the router.
            nullable: true
            properties:
              conditions:
                description: "`Ready` is true when every selected node has its session, and BFD is up if it is on."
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
              established:
                default: 0
                description: How many of the selected nodes have an established session.
                format: uint32
                minimum: 0.0
                type: integer
              selectedNodes:
                default: 0
                description: How many nodes with an agent the selector matches.
                format: uint32
                minimum: 0.0
                type: integer
              sessions:
                description: The sessions of at most 256 nodes, the unhealthy ones first.
                items:
                  properties:
                    address:
                      description: The router's address, as configured or discovered.
                      type: string
                    bfd:
                      description: "The state of BFD if it is on: `Down`, `Init` or `Up`."
                      type: string
                    capabilities:
                      description: >-
                        The capabilities that both ends have agreed on, among `IPv4`, `IPv6` and
                        `GracefulRestart`.
                      items:
                        type: string
                      type: array
                    lastError:
                      description: The cause of the last error, and its fix.
                      type: string
                    lastErrorReason:
                      description: >-
                        The reason of the last error, such as `WrongPeerASN`. It stays after the
                        session is back.
                      type: string
                    node:
                      description: The node's name.
                      type: string
                    routes:
                      default: 0
                      description: How many routes the node has announced.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    since:
                      description: When the session was established.
                      format: date-time
                      nullable: true
                      type: string
                    state:
                      description: The session's state. It is `Unknown` while the node's agent does not report.
                      enum:
                      - Unknown
                      - Connecting
                      - Established
                      type: string
                  required:
                  - node
                  - state
                  type: object
                type: array
            type: object
        required:
        - spec
        title: PublicIPPeer
        type: object
    served: true
    storage: true
    subresources:
      status: {}
