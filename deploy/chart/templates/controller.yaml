{{- $controller := .Values.controller }}
{{- $provisioners := .Values.provisioners }}
{{- $hasProvisioners := or $provisioners.builtIn $provisioners.extraContainers }}
{{- if and .Values.autoClaim (not .Values.addresses) }}
{{- fail "autoClaim applies to the default class: set addresses too" }}
{{- end }}
{{- if and .Values.bgp (not .Values.addresses) }}
{{- fail "bgp applies to the default class: set addresses too" }}
{{- end -}}
apiVersion: v1
kind: Service
metadata:
  name: lodestone-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lodestone.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "lodestone.selector" "controller" | nindent 4 }}
  {{- if $hasProvisioners }}
  # A provisioner that crashes makes the controller's pod unready, which must not cut agents off.
  publishNotReadyAddresses: true
  {{- end }}
  ports:
    - {name: grpc, port: 9743, targetPort: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lodestone-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lodestone.labels" . | nindent 4 }}
spec:
  replicas: {{ $controller.replicas }}
  # Every new replica starts before an old one stops, so an upgrade seldom changes the leader twice.
  strategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "lodestone.selector" "controller" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "lodestone.selector" "controller" | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: controller
        {{- if $hasProvisioners }}
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: provisioners
        {{- end }}
    spec:
      serviceAccountName: lodestone-controller
      priorityClassName: {{ quote $controller.priorityClassName }}
      enableServiceLinks: false
      # The controller resolves no cluster names, so it need not wait for cluster DNS.
      dnsPolicy: Default
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector:
        {{- toYaml $controller.nodeSelector | nindent 8 }}
      tolerations:
        # The controller must tolerate this taint, because it is what removes the taint.
        - {key: network.cozystack.io/agent-not-ready, operator: Exists}
        {{- with $controller.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "lodestone.selector" "controller" | nindent 14 }}
      containers:
        - name: controller
          {{- include "lodestone.image" . | nindent 10 }}
          command: [/lodestone-controller]
          args:
            - --grpc-port=9743
            - --http-port=9744
            {{- range .Values.addresses | default list | toStrings }}
            - {{ printf "--address=%s" . | quote }}
            {{- end }}
            {{- range .Values.internalNetworks | default list | toStrings }}
            - {{ printf "--internal-network=%s" . | quote }}
            {{- end }}
            {{- with .Values.agent.maxAddresses }}
            - --max-addresses={{ int64 . }}
            {{- end }}
            {{- with .Values.namespaceSharePercent }}
            - --namespace-share-percent={{ int64 . }}
            {{- end }}
            {{- if .Values.bgp }}
            - --bgp
            {{- end }}
            {{- if .Values.autoClaim }}
            - --auto-claim
            {{- end }}
            {{- if .Values.pauseAllocation }}
            - --pause-allocation
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: RUST_LOG
              value: {{ $controller.logLevel | quote }}
            - {name: LOG_FORMAT, value: {{ .Values.logFormat }}}
            {{- include "lodestone.apiServerEnv" . | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 9743}
            - {name: metrics, containerPort: 9744}
          readinessProbe:
            httpGet: {port: metrics, path: /readyz}
            periodSeconds: 1
            timeoutSeconds: 2
            failureThreshold: 6
          livenessProbe:
            httpGet: {port: metrics, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- $limit := add 512 (include "lodestone.addressMemory" .) }}
            {{- include "lodestone.resources" (list $controller.resources $limit) | nindent 12 }}
          {{- include "lodestone.unprivileged" . | nindent 10 }}
      {{- /* Only provisioners get this volume: by default, `kubectl drain` refuses a pod with an emptyDir. */}}
      {{- if $hasProvisioners }}
          volumeMounts:
            - {name: provisioners, mountPath: /run/provisioners}
        {{- range $provisioners.builtIn }}
        - name: {{ . }}
          {{- include "lodestone.image" $ | nindent 10 }}
          command: [/lodestone-provisioner, {{ . }}, --log-format={{ $.Values.logFormat }}]
          {{- with $provisioners.env }}
          env: {{ toJson . }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- include "lodestone.resources" (list $provisioners.resources 256) | nindent 12 }}
          {{- include "lodestone.unprivileged" $ | nindent 10 }}
          volumeMounts: {{ append $provisioners.volumeMounts (dict "name" "provisioners" "mountPath" "/run/provisioners") | toJson }}
        {{- end }}
        {{- range $provisioners.extraContainers }}
        - {{ toJson . }}
        {{- end }}
      volumes: {{ append $provisioners.volumes (dict "name" "provisioners" "emptyDir" dict) | toJson }}
      {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lodestone-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lodestone.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "lodestone.selector" "controller" | nindent 6 }}
