{{- $agent := .Values.agent }}
{{- $port := regexFind "[0-9]+$" $agent.listen }}
{{- $host := trimSuffix (printf ":%s" $port) $agent.listen | trimAll "[]" }}
{{- $probeHost := get (dict "0.0.0.0" "127.0.0.1" "::" "::1") $host | default $host -}}
# The agent never calls the API server. This account only names it to the controller.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lodestone-agent
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lodestone.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: lodestone-agent
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lodestone.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "lodestone.selector" "agent" | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ toJson $agent.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "lodestone.selector" "agent" | nindent 8 }}
    spec:
      serviceAccountName: lodestone-agent
      hostNetwork: true
      priorityClassName: {{ quote $agent.priorityClassName }}
      enableServiceLinks: false
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector:
        {{- toYaml $agent.nodeSelector | nindent 8 }}
      tolerations:
        # The agent must tolerate this taint, which is lifted only once the agent runs.
        - {key: network.cozystack.io/agent-not-ready, operator: Exists}
        {{- with $agent.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      containers:
        - name: agent
          {{- include "lodestone.image" . | nindent 10 }}
          command: [/lodestone-agent, run]
          args:
            - --discovery-dir=/etc/lodestone/discovery
            - --token-file=/etc/lodestone/identity/token
            - --hook={{ $agent.hook }}
            - {{ printf "--listen=%s" $agent.listen | quote }}
            {{- include "lodestone.cniArgs" . | nindent 12 }}
            {{- with $agent.probeIntervalMilliseconds }}
            - --probe-interval-ms={{ int64 . }}
            {{- end }}
            {{- with $agent.maxAddresses }}
            - --max-addresses={{ int64 . }}
            {{- end }}
            {{- with $agent.maxFlows }}
            - --max-flows={{ int64 . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: RUST_LOG
              value: {{ $agent.logLevel | quote }}
            - {name: LOG_FORMAT, value: {{ .Values.logFormat }}}
          {{- if eq $host "0.0.0.0" "::" }}
          ports:
            - {name: metrics, containerPort: {{ $port }}, hostPort: {{ $port }}}
          {{- end }}
          readinessProbe:
            httpGet: {host: {{ quote $probeHost }}, port: {{ $port }}, path: /readyz}
            periodSeconds: 1
            timeoutSeconds: 2
            failureThreshold: 6
          # On a node with no CPU to spare, the kernel can take minutes to verify the programs.
          startupProbe:
            httpGet: {host: {{ quote $probeHost }}, port: {{ $port }}, path: /healthz}
            periodSeconds: 1
            failureThreshold: 600
          livenessProbe:
            httpGet: {host: {{ quote $probeHost }}, port: {{ $port }}, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- $flows := div (int64 ($agent.maxFlows | default 262144)) 1024 }}
            {{- $limit := add 256 $flows (include "lodestone.addressMemory" .) }}
            {{- include "lodestone.resources" (list $agent.resources $limit) | nindent 12 }}
          {{- include "lodestone.nodeSecurity" . | nindent 10 }}
          volumeMounts:
            {{- include "lodestone.nodeMounts" . | nindent 12 }}
            - {name: discovery, mountPath: /etc/lodestone/discovery, readOnly: true}
            - {name: identity, mountPath: /etc/lodestone/identity, readOnly: true}
      volumes:
        {{- include "lodestone.nodeVolumes" . | nindent 8 }}
        # The controller creates this ConfigMap, and the pod starts once it exists.
        - name: discovery
          configMap: {name: lodestone-discovery}
        - name: identity
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: lodestone, expirationSeconds: 3600}
