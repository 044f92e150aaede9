# Generated from api/src by `REGENERATE=1 cargo xtask test unit`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: publicipclaims.network.cozystack.io
spec:
  group: network.cozystack.io
  names:
    kind: PublicIPClaim
    plural: publicipclaims
    shortNames:
    - pipc
    singular: publicipclaim
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.publicIPs[?(@.family=="IPv4")].address
      name: IPv4
      type: string
    - jsonPath: .status.publicIPs[?(@.family=="IPv6")].address
      name: IPv6
      type: string
    - jsonPath: .status.attachedTo[0].name
      name: Attached
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.className
      name: Class
      priority: 1
      type: string
    - jsonPath: .status.nodes[0]
      name: Node
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A tenant's request for a public address, like a PersistentVolumeClaim. A
          Service or a pod names it in the annotation `network.cozystack.io/public-ip-claim`, and
          an EgressIdentity in `spec.claimName`.
        properties:
          spec:
            default:
              family: IPv4
              sharing: Exclusive
            description: What the tenant asks for. Every field is optional.
            properties:
              activeTarget:
                description: >-
                  Chooses which workload has the claim when several name it. A change takes
                  effect at once, or for a Service as soon as it has a ready endpoint. When the claim
                  moves between Services, open connections drain.
                nullable: true
                properties:
                  kind:
                    default: Service
                    description: The workload's kind.
                    enum:
                    - Service
                    - Pod
                    - EgressIdentity
                    type: string
                  name:
                    description: The workload's name, in the claim's namespace.
                    maxLength: 253
                    minLength: 1
                    type: string
                required:
                - name
                type: object
              className:
                description: >-
                  The class to take addresses from. If it is absent, the default class is used
                  and its name is filled in on binding. It is updated if an admin switches the
                  addresses to another class.
                maxLength: 253
                minLength: 1
                nullable: true
                type: string
              family:
                default: IPv4
                description: >-
                  The IP family of the address. `Dual` binds one address of each family, or
                  neither. You can change a claim to `Dual` later, and it keeps the address that it has.
                enum:
                - IPv4
                - IPv6
                - Dual
                type: string
              publicIPNames:
                description: >-
                  The names of particular PublicIPs to bind, at most one of each family. The
                  claim waits for any that does not exist. The controller fills this in on binding, and
                  a name cannot be removed afterwards.
                items:
                  maxLength: 45
                  pattern: ^pip-[0-9a-f-]+$
                  type: string
                maxItems: 2
                type: array
              sharing:
                default: Exclusive
                description: "`Shared` lets several Services use the claim at once on different ports, together with one EgressIdentity, which needs the ports from 16384 up. A pod never shares a claim."
                enum:
                - Exclusive
                - Shared
                type: string
            type: object
            x-kubernetes-validations:
            - message: "publicIPNames cannot be changed or removed once set: create another claim"
              rule: "!has(oldSelf.publicIPNames) || oldSelf.publicIPNames.all(n, has(self.publicIPNames) && n in self.publicIPNames)"
            - message: "family can only be changed to Dual: create another claim"
              rule: self.family == oldSelf.family || self.family == 'Dual'
            - message: publicIPNames takes one PublicIP for each family that spec.family asks for
              rule: "!has(self.publicIPNames) || ['IPv4', 'IPv6'].all(f, self.publicIPNames.filter(n, n.matches('^pip(-[0-9]+){4}$') == (f == 'IPv4')).size() <= (self.family in [f, 'Dual'] ? 1 : 0))"
          status:
            description: The claim's addresses, and whether they are served.
            nullable: true
            properties:
              allocating:
                description: The PublicIPs chosen for the claim, while it is being bound to them.
                items:
                  type: string
                type: array
              attachedTo:
                description: The workloads that have the claim.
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
                      description: The workload's name, in the claim's namespace.
                      type: string
                    ports:
                      description: The ports that the workload has, such as `TCP/443`.
                      items:
                        type: string
                      type: array
                  required:
                  - kind
                  - name
                  type: object
                type: array
              conditions:
                description: "`Bound` is true when the claim has all its addresses, `Attached` when a workload has the claim, and `Ready` when a packet sent now is served."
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
              nodes:
                description: The nodes that receive the addresses' traffic from the network.
                items:
                  type: string
                type: array
              phase:
                default: Pending
                description: "`Pending` until the claim has its addresses, and then `Bound`. `Lost` means that a PublicIP was taken from the claim by force, or that its provider no longer has it. The claim is not given another."
                enum:
                - Pending
                - Bound
                - Lost
                type: string
              publicIPs:
                description: The claim's addresses.
                items:
                  properties:
                    address:
                      description: The address.
                      type: string
                    family:
                      description: The address's IP family.
                      enum:
                      - IPv4
                      - IPv6
                      type: string
                    name:
                      description: The PublicIP's name.
                      type: string
                  required:
                  - address
                  - family
                  - name
                  type: object
                type: array
              switchedTo:
                description: >-
                  The class that an admin has switched the claim's addresses to. It is cleared
                  once `spec.className` has been updated.
                maxLength: 253
                nullable: true
                type: string
            type: object
        title: PublicIPClaim
        type: object
        x-kubernetes-validations:
        - message: "className cannot be changed or removed once set: create another claim"
          rule: "!has(oldSelf.spec.className) || has(self.spec.className) && (self.spec.className == oldSelf.spec.className || has(self.status) && has(self.status.switchedTo) && self.spec.className == self.status.switchedTo)"
    served: true
    storage: true
    subresources:
      status: {}
