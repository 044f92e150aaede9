apiVersion: v1
kind: ServiceAccount
metadata:
  name: lodestone-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lodestone.labels" . | nindent 4 }}
  {{- with .Values.controller.serviceAccountAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lodestone-controller
  labels:
    {{- include "lodestone.labels" . | nindent 4 }}
rules:
  # The controller needs `delete` on claims and PublicIPNodes only to change their owners, where the
  # admission plugin OwnerReferencesPermissionEnforcement is on.
  - apiGroups: [network.cozystack.io]
    resources: [publicips, publicipclaims, publicipnodes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [network.cozystack.io]
    resources: [publicipclasses]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [network.cozystack.io]
    resources: [egressidentities, publicippeers]
    verbs: [list, watch]
  - apiGroups: [network.cozystack.io]
    resources: [egressidentities/status, publicips/status, publicipclaims/status, publicipclasses/status, publicippeers/status, publicipnodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [services, pods, nodes, namespaces, resourcequotas]
    verbs: [list, watch]
  # An agent asks what a pod is before the pod gets its network.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  # The controller patches Nodes only for the taint network.cozystack.io/agent-not-ready.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [services/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  {{- with .Values.provisioners }}
  {{- if or .builtIn .extraContainers }}
  # The controller writes the annotations that pin an address for another backend.
  - apiGroups: [""]
    resources: [services]
    verbs: [patch]
  {{- end }}
  {{- if has "metallb" .builtIn }}
  - apiGroups: [metallb.io]
    resources: [ipaddresspools, l2advertisements, bgpadvertisements]
    verbs: [get, create, update, delete]
  {{- end }}
  {{- if has "cilium" .builtIn }}
  - apiGroups: [cilium.io]
    resources: [ciliumloadbalancerippools]
    verbs: [get, create, update, delete]
  {{- end }}
  {{- range .extraRules }}
  - {{ toJson . }}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lodestone-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lodestone.labels" . | nindent 4 }}
rules:
  # RBAC cannot limit `create` by name.
  - apiGroups: [""]
    resources: [secrets, configmaps]
    verbs: [create]
  # The controller reads the Secrets that hold the passwords of PublicIPPeers.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [lodestone-ca, lodestone-probe-key]
    verbs: [get, list, watch, update]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [lodestone-discovery]
    verbs: [get, list, watch, update]
  - apiGroups: [""]
    resources: [services]
    resourceNames: [lodestone-controller]
    verbs: [get]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [lodestone-controller]
    verbs: [get, update]
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: lodestone-controller
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  labels:
    {{- include "lodestone.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: lodestone-controller}
subjects:
  - {kind: ServiceAccount, name: lodestone-controller, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- if .Values.admission.enabled }}
---
# RBAC cannot narrow the controller's right to patch Nodes, so this policy does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: lodestone-nodes
  labels:
    {{- include "lodestone.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - name: controller
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:lodestone-controller'
  validations:
    - expression: >-
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.spec.?unschedulable == oldObject.spec.?unschedulable &&
        object.spec.?podCIDRs == oldObject.spec.?podCIDRs &&
        object.spec.?providerID == oldObject.spec.?providerID &&
        object.spec.?taints.orValue([]).filter(taint,
          taint.key != 'network.cozystack.io/agent-not-ready' || taint.effect != 'NoSchedule') ==
          oldObject.spec.?taints.orValue([]).filter(taint, taint.key != 'network.cozystack.io/agent-not-ready')
      reason: Forbidden
      message: The controller may only remove the taint network.cozystack.io/agent-not-ready, or add it with the effect NoSchedule.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: lodestone-nodes
  labels:
    {{- include "lodestone.labels" . | nindent 4 }}
spec:
  policyName: lodestone-nodes
  validationActions: [Deny]
{{- end }}
