{{/* The annotations that pin a Service to literal addresses, as a JSON list. */}}
{{- define "lodestone.admission.addressAnnotations" -}}
{{- concat .Values.admission.extraAnnotations.addresses (list
  "metallb.io/loadBalancerIPs"
  "metallb.universe.tf/loadBalancerIPs"
  "lbipam.cilium.io/ips"
  "io.cilium/lb-ipam-ips"
  "kube-vip.io/loadbalancerIPs"
  "eip.openelb.kubesphere.io/v1alpha1"
  "purelb.io/addresses"
) | toJson }}
{{- end }}

{{/* The annotations that reach an address by a name, a pool or a sharing key, as a JSON list. */}}
{{- define "lodestone.admission.otherAnnotations" -}}
{{- concat .Values.admission.extraAnnotations.other (list
  "metallb.io/address-pool"
  "metallb.io/allow-shared-ip"
  "metallb.universe.tf/address-pool"
  "metallb.universe.tf/allow-shared-ip"
  "lbipam.cilium.io/sharing-key"
  "lbipam.cilium.io/sharing-cross-namespace"
  "io.cilium/lb-ipam-sharing-key"
  "io.cilium/lb-ipam-sharing-cross-namespace"
  "eip.openelb.kubesphere.io/v1alpha2"
  "service.beta.kubernetes.io/aws-load-balancer-eip-allocations"
  "networking.gke.io/load-balancer-ip-addresses"
  "purelb.io/allow-shared-ip"
  "purelb.io/service-group"
  "network.cozystack.io/switching"
  "network.cozystack.io/former-load-balancer-class"
) | toJson }}
{{- end }}

{{/* Turns a list of namespace/name into a JSON list of user names. */}}
{{- define "lodestone.admission.userNames" -}}
{{- $users := list }}
{{- range . }}
{{- if not (regexMatch "^[a-z0-9-]+/[a-z0-9.-]+$" (toString .)) }}
{{- fail (printf "admission: write the ServiceAccount %q as namespace/name" (toString .)) }}
{{- end }}
{{- $users = append $users (printf "system:serviceaccount:%s" (replace "/" ":" .)) }}
{{- end }}
{{- toJson $users }}
{{- end }}

{{/* What both policies match. A write to a Service's status can change its annotations too. */}}
{{- define "lodestone.admission.match" -}}
failurePolicy: Fail
matchConstraints:
  resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      operations: [CREATE, UPDATE]
      resources: [services, services/status]
{{- end }}

{{/*
The variables that both policies start from: what this write adds or changes. Whatever the Service
had already is left out, so it stays editable.
*/}}
{{- define "lodestone.admission.changes" -}}
- name: annotations
  expression: object.metadata.?annotations.orValue({})
- name: oldAnnotations
  expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
- name: changedAnnotations
  expression: >-
    variables.annotations.filter(key,
      !(key in variables.oldAnnotations) || variables.oldAnnotations[key] != variables.annotations[key])
- name: addressAnnotations
  expression: >-
    {{ include "lodestone.admission.addressAnnotations" . }}.filter(key, key in variables.changedAnnotations)
- name: loadBalancerIP
  expression: >-
    [object.spec.?loadBalancerIP.orValue('')].filter(address, address != '' &&
      (oldObject == null || address != oldObject.spec.?loadBalancerIP.orValue('')))
- name: externalIPs
  expression: >-
    object.spec.?externalIPs.orValue([]).filter(address,
      oldObject == null || !(address in oldObject.spec.?externalIPs.orValue([])))
- name: addresses
  expression: >-
    (variables.addressAnnotations.map(key, string(variables.annotations[key])) +
      variables.loadBalancerIP.map(address, string(address)) +
      variables.externalIPs.map(address, string(address))
    ).join(',').split(',').map(address, address.trim()).filter(address, address != '')
{{- end }}

{{/* The end of every refusal, as a CEL string. */}}
{{- define "lodestone.admission.advice" -}}
' Instead, create a PublicIPClaim in this namespace and name it in the annotation network.cozystack.io/public-ip-claim.'
{{- end }}

{{- define "lodestone.admission.actions" -}}
{{- ternary "[Deny]" "[Warn, Audit]" (eq .Values.admission.mode "enforce") }}
{{- end }}
