{{- /*
Programs, rules and the CNI plugin outlive the agent's pod, by design. After an uninstall, and
only then, a DaemonSet removes them. Helm waits only for Jobs, so a Job waits for it. The Job
also lifts the taint that waits for an agent, which no controller is left to do.
*/}}
{{- define "lodestone.cleanupMetadata" -}}
namespace: {{ .Release.Namespace }}
{{ include "lodestone.cleanupClusterMetadata" . }}
{{- end }}
{{- define "lodestone.cleanupClusterMetadata" -}}
name: lodestone-cleanup
labels:
  {{- include "lodestone.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}
{{- define "lodestone.cleanupPod" -}}
hostNetwork: true
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
terminationGracePeriodSeconds: 1
{{- end }}
{{- $toleration := dict "key" "network.cozystack.io/agent-not-ready" "operator" "Exists" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "lodestone.cleanupMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "lodestone.cleanupMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [lodestone-cleanup], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "lodestone.cleanupMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: lodestone-cleanup}
subjects:
  - {kind: ServiceAccount, name: lodestone-cleanup, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "lodestone.cleanupClusterMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "lodestone.cleanupClusterMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: lodestone-cleanup}
subjects:
  - {kind: ServiceAccount, name: lodestone-cleanup, namespace: {{ .Release.Namespace }}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "lodestone.cleanupMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "lodestone.selector" "cleanup" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "lodestone.selector" "cleanup" | nindent 8 }}
    spec:
      {{- include "lodestone.cleanupPod" . | nindent 6 }}
      automountServiceAccountToken: false
      priorityClassName: {{ quote .Values.agent.priorityClassName }}
      nodeSelector: {{ toJson .Values.agent.nodeSelector }}
      tolerations: {{ append (.Values.agent.tolerations | default list) $toleration | toJson }}
      initContainers:
        - name: cleanup
          {{- include "lodestone.image" . | nindent 10 }}
          command: [/lodestone-agent, cleanup]
          args:
            {{- include "lodestone.cniArgs" . | nindent 12 }}
          {{- include "lodestone.nodeSecurity" . | nindent 10 }}
          volumeMounts:
            {{- include "lodestone.nodeMounts" . | nindent 12 }}
      containers:
        - name: done
          {{- include "lodestone.image" . | nindent 10 }}
          command: [/lodestone-agent, idle]
          {{- include "lodestone.unprivileged" . | nindent 10 }}
      volumes:
        {{- include "lodestone.nodeVolumes" . | nindent 8 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "lodestone.cleanupMetadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  activeDeadlineSeconds: 240
  template:
    spec:
      {{- include "lodestone.cleanupPod" . | nindent 6 }}
      serviceAccountName: lodestone-cleanup
      restartPolicy: Never
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      tolerations: {{ append (.Values.controller.tolerations | default list) $toleration | toJson }}
      containers:
        - name: wait
          {{- include "lodestone.image" . | nindent 10 }}
          command: [/lodestone-controller, --identity=cleanup, --finish-uninstall=lodestone-cleanup]
          env:
            {{- include "lodestone.apiServerEnv" . | nindent 12 }}
          {{- include "lodestone.unprivileged" . | nindent 10 }}
