# Generated from api/src by `REGENERATE=1 cargo xtask test unit`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: publicips.network.cozystack.io
spec:
  group: network.cozystack.io
  names:
    kind: PublicIP
    plural: publicips
    shortNames:
    - pip
    singular: publicip
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.address
      name: Address
      type: string
    - jsonPath: .spec.className
      name: Class
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.claimRef.namespace
      name: Namespace
      type: string
    - jsonPath: .spec.claimRef.name
      name: Claim
      type: string
    - jsonPath: .status.nodes[0]
      name: Node
      type: string
    - jsonPath: .spec.reclaimPolicy
      name: Reclaim
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: "One public address, like a PersistentVolume. Its name is `pip-` and the address with dashes for dots and colons, so no address exists twice: `pip-203-0-113-130`, `pip-2001-db8--7`. A final `::` is written `--0`."
        properties:
          spec:
            description: The address, and the claim that it belongs to.
            properties:
              address:
                description: The IPv4 or IPv6 address, in its shortest form and in lower case.
                maxLength: 45
                type: string
                x-kubernetes-validations:
                - message: must be one unicast IP address, with no prefix length
                  rule: isIP(self) && ip(self).isGlobalUnicast()
                - message: must be in its shortest form and in lower case, such as 2001:db8::7
                  rule: "!isIP(self) || ip.isCanonical(self)"
              claimRef:
                description: >-
                  The claim that has the address, that had it, or that it is reserved for. Remove
                  this field from a Released PublicIP to make it Available.
                nullable: true
                properties:
                  name:
                    description: The claim's name.
                    maxLength: 253
                    minLength: 1
                    type: string
                  namespace:
                    description: The claim's namespace.
                    maxLength: 63
                    minLength: 1
                    type: string
                  releasedAt:
                    description: When the claim with this `uid` was deleted.
                    format: date-time
                    nullable: true
                    type: string
                  reserved:
                    description: >-
                      True if the address was reserved when it was bound. It becomes reserved again
                      when the claim is deleted, whatever its reclaim policy.
                    type: boolean
                  uid:
                    description: >-
                      The claim's UID, which is set on binding. Without it, the address is reserved
                      for any claim of that namespace and name.
                    minLength: 1
                    nullable: true
                    type: string
                required:
                - name
                - namespace
                type: object
              className:
                description: >-
                  The class that the address belongs to. The address need not be in the class's
                  ranges. Change the class with `kubectl publicip switch`.
                maxLength: 253
                minLength: 1
                type: string
              reclaimPolicy:
                default: Retain
                description: >-
                  What happens when the claim is deleted. `Retain` keeps the PublicIP as
                  Released, and `Delete` returns the address to the class's range.
                enum:
                - Retain
                - Delete
                type: string
              source:
                default:
                  fromClass: {}
                description: "Where the address comes from: the class's own ranges, or a cloud provider."
                properties:
                  fromClass:
                    description: Set if Lodestone manages the address, so that this object is its only record.
                    nullable: true
                    type: object
                  providerRef:
                    description: >-
                      Set if the address is reserved at the class's provider. Lodestone never
                      releases it there.
                    nullable: true
                    properties:
                      id:
                        description: "The provider's name for the address: an allocation ID at AWS, or the address's name at GCP."
                        maxLength: 253
                        pattern: ^[^\s,]+$
                        type: string
                    required:
                    - id
                    type: object
                type: object
                x-kubernetes-validations:
                - message: set fromClass or providerRef, and not both
                  rule: "!has(self.fromClass) || !has(self.providerRef)"
            required:
            - address
            - className
            type: object
          status:
            description: How the address is being used.
            nullable: true
            properties:
              associatedTo:
                description: >-
                  The workloads that the address serves. If there are none, no node announces the
                  address.
                items:
                  properties:
                    kind:
                      description: The workload's kind.
                      enum:
                      - Service
                      - Pod
                      - EgressIdentity
                      type: string
                    name:
                      description: The workload's name.
                      type: string
                    namespace:
                      description: The workload's namespace.
                      type: string
                  required:
                  - kind
                  - name
                  - namespace
                  type: object
                type: array
              binding:
                description: >-
                  The UIDs of this object and of its claim, once the controller has seen them
                  bound. This distinguishes a claim that was removed by force from one that a restore
                  has not brought back yet.
                nullable: true
                type: string
              failover:
                description: How other nodes take over if the node that answers ARP or NDP is lost.
                nullable: true
                properties:
                  holderLife:
                    default: 0
                    description: >-
                      The incarnation number (`spec.life` in its PublicIPNode) of the answering node
                      when it was elected.
                    format: uint64
                    minimum: 0.0
                    type: integer
                  standbys:
                    description: The nodes that take over, in order. They do so without the controller.
                    items:
                      properties:
                        life:
                          description: The node's incarnation number when it was listed.
                          format: uint64
                          minimum: 0.0
                          type: integer
                        node:
                          description: The node's name.
                          type: string
                      required:
                      - life
                      - node
                      type: object
                    type: array
                type: object
              message:
                description: Why the address is in this phase, and what to do about it.
                nullable: true
                type: string
              nodes:
                description: >-
                  The node that answers ARP or NDP for the address, followed by up to 16 nodes
                  that announce it over BGP.
                items:
                  type: string
                type: array
              phase:
                default: Available
                description: "`Available` means that the address has no claim, `Bound` that it has one, and `Released` that its claim is gone. `Conflict` means that something uses the address without its claim, and `Lost` that its provider no longer has it."
                enum:
                - Available
                - Bound
                - Released
                - Conflict
                - Lost
                type: string
              portBlocks:
                description: >-
                  The source ports that each node may use, while an EgressIdentity has the
                  address.
                nullable: true
                properties:
                  granted:
                    description: The blocks of ports of each node that has a selected pod.
                    items:
                      properties:
                        blocks:
                          description: >-
                            The numbers of the node's blocks. Block N is the 256 ports that start at N
                            times 256.
                          items:
                            format: uint32
                            minimum: 0.0
                            type: integer
                          type: array
                        node:
                          description: The node's name.
                          type: string
                      required:
                      - blocks
                      - node
                      type: object
                    type: array
                  released:
                    description: >-
                      Free blocks that were used before, oldest first. They are granted again only
                      when no other is free.
                    items:
                      format: uint32
                      minimum: 0.0
                      type: integer
                    type: array
                type: object
              rivalMAC:
                description: The MAC of another host on the network that answers for the address.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: PublicIP
        type: object
        x-kubernetes-validations:
        - message: >-
            the name must be pip- and the address with dashes for dots and colons, such as
            pip-203-0-113-130 or pip-2001-db8--7
          rule: "self.metadata.name == 'pip-' + self.spec.address.replace('.', '-').replace(':', '-') + (self.spec.address.endsWith(':') ? '0' : '')"
    selectableFields:
    - jsonPath: .spec.className
    - jsonPath: .status.phase
    served: true
    storage: true
    subresources:
      status: {}
