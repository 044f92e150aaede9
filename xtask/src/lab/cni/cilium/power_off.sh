#!/bin/bash
# Removes what Cilium keeps in a node's kernel, which a real node loses with its power.
set -euo pipefail

# Its programs leave their hooks when their pinned links go.
rm -rf /sys/fs/bpf/cilium /sys/fs/bpf/tc

for link in /sys/class/net/cilium_* /sys/class/net/lxc*; do
  # A veth goes with its peer, and with its pod's network.
  ip link delete "${link##*/}" || [[ ! -e $link ]]
done

for tables in iptables ip6tables; do
  "$tables-save" | sed '/CILIUM/d' | "$tables-restore"
done
ipset list -name | sed -n 's/^cilium/destroy &/p' | ipset restore

for family in -4 -6; do
  # Cilium moves the rule of the local table from priority 0 to 100.
  ip "$family" rule flush
  [[ -n $(ip "$family" rule list table local) ]] || ip "$family" rule add priority 0 table local
  ip "$family" rule add priority 32766 table main
  # Its proxy's tables, and its routes to other nodes' pods.
  for table in 2004 2005; do
    # This fails for a table that has never had a route.
    ip "$family" route flush table "$table" || true
  done
  ip "$family" route list proto kernel | sed -n 's/^\([^ ]*\) via .*/route delete \1/p' | ip "$family" -batch -
done
ip -4 rule add priority 32767 table default
