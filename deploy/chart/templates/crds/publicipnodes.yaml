# Generated from api/src by `REGENERATE=1 cargo xtask test unit`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: publicipnodes.network.cozystack.io
spec:
  group: network.cozystack.io
  names:
    kind: PublicIPNode
    plural: publicipnodes
    shortNames:
    - pipnode
    singular: publicipnode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.links[?(@.hook)].name
      name: Link
      type: string
    - jsonPath: .spec.links[?(@.hook)].hook
      name: Hook
      type: string
    - jsonPath: .status.conditions[?(@.type=="HasRoom")].status
      name: Room
      type: string
    - jsonPath: .status.conditions[?(@.type=="Healthy")].status
      name: Healthy
      type: string
    - jsonPath: .status.podNetwork
      name: Pod network
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          The network interfaces and the health of one node, as its agent last reported
          them. The controller writes it, so that a new leader knows the nodes whose agents
          are down. It has its Node's name, and is deleted with it.
        properties:
          spec:
            default:
              life: 0
            description: What the node's agent last reported.
            properties:
              life:
                default: 0
                description: >-
                  The node's incarnation number. It rises each time that the other nodes lose
                  this node or find it again, and is odd while the node is lost.
                format: uint64
                minimum: 0.0
                type: integer
              links:
                description: >-
                  The node's Ethernet interfaces that are up, apart from those of pods and the
                  members of bonds and bridges.
                items:
                  properties:
                    addresses:
                      description: The node's own addresses on the interface, with their prefix lengths.
                      items:
                        type: string
                      type: array
                    filtersSources:
                      description: >-
                        If true, the interface's switch port drops packets whose source address is not
                        the node's. The node then passes packets on through the tunnel.
                      type: boolean
                    gateways:
                      description: The next hops of the interface's default routes.
                      items:
                        type: string
                      type: array
                    hook:
                      description: >-
                        The kernel hook that Lodestone's eBPF programs are attached to. If it is
                        absent, they are not attached to this interface.
                      enum:
                      - XDP
                      - TC
                      - null
                      nullable: true
                      type: string
                    hookReason:
                      description: Why the programs are not attached to XDP, on an interface that needs them.
                      type: string
                    mac:
                      description: The interface's MAC address.
                      type: string
                    name:
                      description: The interface's name.
                      type: string
                    routerMac:
                      description: >-
                        For an interface with no default route, the MAC address that outside traffic
                        comes from.
                      type: string
                  required:
                  - mac
                  - name
                  type: object
                type: array
            type: object
          status:
            description: The state of the node's datapath.
            nullable: true
            properties:
              conditions:
                description: "`HasRoom` is true while none of the node's eBPF maps is four fifths full. `Healthy` is true while the agent has found no fault of the node as a whole. If either is false, its message has the cause and the fix."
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
              podNetwork:
                description: >-
                  What the agent has detected of the node's CNI. It is absent until a pod has run
                  on the node.
                type: string
            type: object
        title: PublicIPNode
        type: object
    served: true
    storage: true
    subresources:
      status: {}
