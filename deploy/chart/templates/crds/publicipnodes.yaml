# Generated from api/src by `REGENERATE=1 cargo test -p lodestone-api`.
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
          The links of one node. The controller writes it, so that a new leader knows
          nodes whose agents are away. It has its Node's name, and is deleted with it.
        properties:
          spec:
            default:
              life: 0
            description: What the node's agent last reported.
            properties:
              life:
                default: 0
                description: >-
                  Rises each time that the other nodes lose this one or find it again. It is odd
                  while lost.
                format: uint64
                minimum: 0.0
                type: integer
              links:
                description: >-
                  The Ethernet links that are up, apart from pods' links and members of bonds and
                  bridges.
                items:
                  properties:
                    addresses:
                      description: The node's own addresses on it, with their prefix lengths.
                      items:
                        type: string
                      type: array
                    gateways:
                      description: The next hops of its default routes.
                      items:
                        type: string
                      type: array
                    hook:
                      description: Where the datapath is attached. Absent means that it is not.
                      enum:
                      - XDP
                      - TC
                      - null
                      nullable: true
                      type: string
                    hookReason:
                      description: Why the hook is not XDP, for a link that needs one.
                      type: string
                    mac:
                      description: Its MAC address.
                      type: string
                    name:
                      description: The interface's name.
                      type: string
                    routerMac:
                      description: "For a link with no default route: the MAC that outside traffic comes from."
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
                description: "`HasRoom`: no map of the node is more than four fifths full. `Healthy`: the agent has found no fault of the node as a whole. Otherwise the message has each one's cause and fix."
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
                description: What the agent has seen of the node's CNI. Absent until a pod has run there.
                type: string
            type: object
        title: PublicIPNode
        type: object
    served: true
    storage: true
    subresources:
      status: {}
