{{/* What a container needs to change its node: the agent, and the clean-up after it. */}}

{{- define "lodestone.nodeSecurity" -}}
securityContext:
  # Added capabilities take effect only for root.
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  # The runtimes' default AppArmor and SELinux policies forbid writing to /sys/fs/bpf.
  appArmorProfile: {type: Unconfined}
  seLinuxOptions: {type: spc_t}
  capabilities:
    drop: [ALL]
    add: [BPF, NET_ADMIN, NET_RAW, PERFMON]
{{- end }}

{{- define "lodestone.cniArgs" -}}
- --cni-bin-dir=/host/cni/bin
{{- if .Values.cni.enabled }}
- --cni-conf-dir=/host/cni/conf
{{- if .Values.cni.nri }}
- --nri-bin-dir=/host/nri/bin
- --nri-conf-dir=/host/nri/conf
{{- end }}
{{- end }}
{{- end }}

{{- define "lodestone.nodeMounts" -}}
- {name: bpffs, mountPath: /sys/fs/bpf}
- {name: state, mountPath: /var/lib/lodestone}
- {name: cni-results, mountPath: /var/lib/cni/results, readOnly: true}
{{- if .Values.cni.enabled }}
- {name: cni-bin, mountPath: /host/cni/bin}
- {name: cni-conf, mountPath: /host/cni/conf}
{{- if .Values.cni.nri }}
- {name: nri-bin, mountPath: /host/nri/bin}
- {name: nri-conf, mountPath: /host/nri/conf}
{{- end }}
{{- end }}
{{- end }}

{{- define "lodestone.nodeVolumes" -}}
# Programs and maps are pinned here, so that they outlive the pod.
- name: bpffs
  hostPath: {path: /sys/fs/bpf, type: Directory}
# This directory is shared with the container runtime's hook, which runs on the node.
- name: state
  hostPath: {path: /var/lib/lodestone, type: DirectoryOrCreate}
# The runtime's record of which link is which pod's.
- name: cni-results
  hostPath: {path: /var/lib/cni/results, type: DirectoryOrCreate}
{{- if .Values.cni.enabled }}
- name: cni-bin
  hostPath: {path: {{ quote .Values.cni.binDir }}, type: DirectoryOrCreate}
- name: cni-conf
  hostPath: {path: {{ quote .Values.cni.confDir }}, type: DirectoryOrCreate}
{{- if .Values.cni.nri }}
# containerd has these two paths built in.
- name: nri-bin
  hostPath: {path: /opt/nri/bin, type: DirectoryOrCreate}
- name: nri-conf
  hostPath: {path: /etc/nri, type: DirectoryOrCreate}
{{- end }}
{{- end }}
{{- end }}
