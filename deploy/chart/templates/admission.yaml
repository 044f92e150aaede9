{{- $admission := .Values.admission }}
{{- if $admission.enabled }}
{{- $controller := printf "%s/lodestone-controller" .Release.Namespace }}
{{- $accounts := append $admission.allow.serviceAccounts $controller }}
{{- $users := include "lodestone.admission.userNames" $accounts | fromJsonArray | concat $admission.allow.users }}
{{- $gitOps := include "lodestone.admission.userNames" $admission.gitOpsServiceAccounts }}
{{- $advice := include "lodestone.admission.advice" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: lodestone-addresses
  labels:
    {{- include "lodestone.labels" . | nindent 4 }}
spec:
  {{- include "lodestone.admission.match" . | nindent 2 }}
  variables:
    {{- include "lodestone.admission.changes" . | nindent 4 }}
    - name: otherAnnotations
      expression: >-
        {{ include "lodestone.admission.otherAnnotations" . }}.filter(key, key in variables.changedAnnotations)
    # A Cilium pool gives its addresses to any Service with this label.
    - name: changesClassLabel
      expression: >-
        object.metadata.?labels[?'network.cozystack.io/class'].hasValue() && (oldObject == null ||
          object.metadata.?labels[?'network.cozystack.io/class'] != oldObject.metadata.?labels[?'network.cozystack.io/class'])
    - name: fields
      expression: >-
        (variables.addressAnnotations + variables.otherAnnotations).map(key, 'the annotation ' + key) +
        (variables.changesClassLabel ? ['the label network.cozystack.io/class'] : []) +
        (size(variables.loadBalancerIP) > 0 ? ['spec.loadBalancerIP'] : []) +
        (size(variables.externalIPs) > 0 ? ['spec.externalIPs'] : [])
    - name: isGitOps
      expression: >-
        request.userInfo.username in {{ $gitOps }}
    - name: isAllowed
      expression: >-
        request.userInfo.username in {{ toJson $users }} ||
        request.userInfo.?groups.orValue([]).exists(group, group in {{ toJson $admission.allow.groups }})
        {{- if $admission.allow.clusterAdmins }} ||
        !request.userInfo.username.startsWith('system:serviceaccount:') &&
          authorizer.group('*').resource('*').check('*').allowed()
        {{- end }}
    # isIP is strict. It refuses the forms that parsers disagree on: leading zeros, zones and
    # IPv4-mapped addresses.
    - name: malformed
      expression: variables.addresses.filter(address, !isIP(address))
  validations:
    - expression: size(variables.fields) == 0 || variables.isGitOps || variables.isAllowed
      reason: Forbidden
      messageExpression: >-
        'You may not choose the address of a Service: remove ' + variables.fields.join(' and ') + '.' +
        {{ $advice }}
    - expression: "!variables.isGitOps || size(variables.otherAnnotations) == 0"
      reason: Forbidden
      messageExpression: >-
        'A GitOps account may pin only literal addresses: remove the annotation ' +
        variables.otherAnnotations.join(' and ') + '.' + {{ $advice }}
    - expression: "!variables.isGitOps || !variables.changesClassLabel"
      reason: Forbidden
      message: Only the controller may set the label network.cozystack.io/class.
    - expression: "!variables.isGitOps || size(variables.malformed) == 0"
      reason: Forbidden
      messageExpression: >-
        strings.quote(variables.malformed[0]) + ' is not a plain IP address. Write addresses such as ' +
        '192.0.2.7 or 2001:db8::7, with commas between them.'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: lodestone-addresses
  labels:
    {{- include "lodestone.labels" . | nindent 4 }}
spec:
  policyName: lodestone-addresses
  validationActions: {{ include "lodestone.admission.actions" . }}
{{- if $admission.gitOpsServiceAccounts }}
---
# This is a separate policy, because a policy with parameters runs once for each class, and not at
# all while there is none.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: lodestone-gitops
  labels:
    {{- include "lodestone.labels" . | nindent 4 }}
spec:
  {{- include "lodestone.admission.match" . | nindent 2 }}
  paramKind: {apiVersion: network.cozystack.io/v1alpha1, kind: PublicIPClass}
  matchConditions:
    - name: gitops-account
      expression: >-
        request.userInfo.username in {{ $gitOps }}
  variables:
    {{- include "lodestone.admission.changes" . | nindent 4 }}
    - name: rangesAreCurrent
      expression: >-
        params.?status.?conditions.orValue([]).exists(condition,
          condition.?observedGeneration.orValue(0) == params.metadata.generation)
    - name: inClass
      expression: >-
        variables.addresses.filter(address, isIP(address) &&
          params.?status.?cidrs.orValue([]).exists(range, cidr(range).containsIP(ip(address))))
  validations:
    - expression: size(variables.inClass) == 0
      reason: Forbidden
      messageExpression: >-
        variables.inClass[0] + ' belongs to the PublicIPClass ' + params.metadata.name +
        ', so a GitOps account may not pin it.' + {{ $advice }}
    - expression: size(variables.addresses) == 0 || variables.rangesAreCurrent
      reason: Forbidden
      messageExpression: >-
        'The controller has not yet published the ranges of the PublicIPClass ' + params.metadata.name +
        ', so this address cannot be checked. Try again; if this persists, check that lodestone-controller is running.'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: lodestone-gitops
  labels:
    {{- include "lodestone.labels" . | nindent 4 }}
spec:
  policyName: lodestone-gitops
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: {{ include "lodestone.admission.actions" . }}
{{- end }}
{{- end }}
