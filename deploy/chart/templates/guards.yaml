{{- /* These policies refuse, from any user, the changes that would stop an address being served. */}}
{{- if .Values.admission.enabled }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: lodestone-bindings
  labels:
    {{- include "lodestone.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [network.cozystack.io], apiVersions: ["*"], resources: [publicips], operations: [UPDATE]}
  matchConditions:
    - name: not-the-controller
      expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:lodestone-controller'
    - name: bound
      expression: >-
        oldObject.?status.?binding.hasValue() && oldObject.spec.?claimRef.?uid.hasValue() &&
        !has(oldObject.spec.claimRef.releasedAt)
  validations:
    - expression: object.spec.?claimRef == oldObject.spec.?claimRef
      reason: Forbidden
      messageExpression: >-
        'Claim ' + oldObject.spec.claimRef.namespace + '/' + oldObject.spec.claimRef.name +
        ' has this address, so spec.claimRef cannot change. Delete that claim first.'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: lodestone-sizes
  labels:
    {{- include "lodestone.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [services], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: ours
      expression: >-
        object.spec.?loadBalancerClass.orValue('') == 'network.cozystack.io/lodestone' ||
        !has(object.spec.loadBalancerClass) &&
          object.metadata.?annotations[?'network.cozystack.io/public-ip-claim'].hasValue()
  # A Service that is too large already may still shrink, or have other fields changed.
  validations:
    - expression: >-
        size(object.spec.?ports.orValue([])) <= 2048 ||
        oldObject != null && size(object.spec.ports) <= size(oldObject.spec.?ports.orValue([]))
      message: Lodestone serves up to 2048 ports of one claim. Use fewer, or give a pod the whole address.
    - expression: >-
        size(object.spec.?loadBalancerSourceRanges.orValue([])) <= 10000 || oldObject != null &&
        size(object.spec.loadBalancerSourceRanges) <= size(oldObject.spec.?loadBalancerSourceRanges.orValue([]))
      message: Lodestone serves up to 10000 source ranges of one Service. List fewer.
{{- range list "lodestone-bindings" "lodestone-sizes" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels:
    {{- include "lodestone.labels" $ | nindent 4 }}
spec:
  policyName: {{ . }}
  validationActions: {{ if eq . "lodestone-sizes" }}{{ include "lodestone.admission.actions" $ }}{{ else }}[Deny]{{ end }}
{{- end }}
{{- end }}
