# Generated from api/src by `REGENERATE=1 cargo xtask test unit`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: egressidentities.network.cozystack.io
spec:
  group: network.cozystack.io
  names:
    kind: EgressIdentity
    plural: egressidentities
    shortNames:
    - egress
    singular: egressidentity
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.claimName
      name: Claim
      type: string
    - jsonPath: .status.addresses[0]
      name: Address
      type: string
    - jsonPath: .spec.mode
      name: Mode
      type: string
    - jsonPath: .status.pods
      name: Pods
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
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
          Makes a claim's addresses the source of the outbound traffic of a group of
          pods. A pod that names a claim itself uses that one. Otherwise it uses the oldest
          EgressIdentity that selects it, and the name breaks a tie.
        properties:
          spec:
            description: Which pods use which claim's addresses as the source of their outbound traffic.
            properties:
              claimName:
                description: >-
                  The name of a claim in the same namespace. While the claim has no address of an
                  IP family, the pods' packets of that family to the outside are dropped.
                maxLength: 253
                minLength: 1
                type: string
              destinations:
                description: "The destinations that the identity applies to: CIDRs, ranges (`192.0.2.10-192.0.2.20`) and single addresses. Other traffic is left to the CNI. If it is empty, the identity applies to everything but the cluster's pods, Services and nodes."
                items:
                  maxLength: 1024
                  type: string
                maxItems: 256
                type: array
              excludedDestinations:
                description: >-
                  Destinations whose traffic is left to the CNI, written like `destinations`.
                  They take precedence over `destinations`.
                items:
                  maxLength: 1024
                  type: string
                maxItems: 256
                type: array
              mode:
                default: Pods
                description: >-
                  With `Pods`, only the pods' own traffic uses the address. With `Gateway`, so
                  does the traffic that they forward for a private network.
                enum:
                - Pods
                - Gateway
                type: string
              podSelector:
                description: >-
                  Selects pods in the same namespace. Write `{}` to select all. Pods with
                  `hostNetwork` are left out.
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
                x-kubernetes-validations:
                - message: >-
                    each expression takes In or NotIn with values, or Exists or DoesNotExist with
                    none
                  rule: "!has(self.matchExpressions) || self.matchExpressions.all(e, has(e.values) && size(e.values) > 0 ? e.operator == 'In' || e.operator == 'NotIn' : e.operator == 'Exists' || e.operator == 'DoesNotExist')"
            required:
            - claimName
            - podSelector
            type: object
          status:
            description: Which pods have the identity, and whether it is served.
            nullable: true
            properties:
              addresses:
                description: The source addresses of the pods' outbound traffic.
                items:
                  type: string
                type: array
              conditions:
                description: "`Attached` is true when the identity has its claim, and `Ready` when a packet sent now leaves from the address. `Overlapping` is true when some selected pods do not have this identity. `PortsAvailable` is true while a busy node can get more source ports."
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
              overriddenBy:
                description: The older EgressIdentities that some of the selected pods have instead.
                items:
                  type: string
                type: array
              pods:
                default: 0
                description: How many of the selected pods have this identity.
                format: uint32
                minimum: 0.0
                type: integer
              selectedPods:
                default: 0
                description: How many scheduled pods the selector matches.
                format: uint32
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: EgressIdentity
        type: object
    served: true
    storage: true
    subresources:
      status: {}
