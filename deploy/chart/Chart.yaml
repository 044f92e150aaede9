apiVersion: v2
name: lodestone
description: Public IP addresses as Kubernetes resources, served by eBPF
type: application
version: 0.1.0
appVersion: 0.1.0
# This version is needed because the admission policy uses CEL's IP and CIDR library.
kubeVersion: ">=1.31.0-0"
keywords: [load-balancer, public-ip, ebpf, xdp]
