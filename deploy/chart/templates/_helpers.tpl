{{/* The labels of every object. */}}
{{- define "lodestone.labels" -}}
app.kubernetes.io/name: lodestone
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The labels that select one component's pods. Takes the component's name. */}}
{{- define "lodestone.selector" -}}
app.kubernetes.io/name: lodestone
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* A container's `image` and `imagePullPolicy`. */}}
{{- define "lodestone.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Entries for a container's `env` that send it straight to `apiServer`, when that is set. */}}
{{- define "lodestone.apiServerEnv" -}}
{{- if .Values.apiServer.host -}}
- name: KUBERNETES_SERVICE_HOST
  value: {{ .Values.apiServer.host | quote }}
- name: KUBERNETES_SERVICE_PORT
  value: {{ .Values.apiServer.port | quote }}
{{- end }}
{{- end }}

{{/*
A container's `resources`. Takes the user's values, and a default memory limit in MiB.
docs/limits.md says how each limit follows from the sizes of the tables.
*/}}
{{- define "lodestone.resources" -}}
{{- $limit := dict "limits" (dict "memory" (printf "%dMi" (index . 1))) }}
{{- mergeOverwrite $limit (index . 0 | default dict) | toYaml }}
{{- end }}

{{/* The memory in MiB for the addresses, and for all that tenants may put behind them. */}}
{{- define "lodestone.addressMemory" -}}
{{- div (mul 48 (max 32768 (int64 .Values.agent.maxAddresses))) 1024 }}
{{- end }}

{{/* The `securityContext` of a container that needs nothing of its node. */}}
{{- define "lodestone.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  seccompProfile: {type: RuntimeDefault}
  capabilities:
    drop: [ALL]
{{- end }}
