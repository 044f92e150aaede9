#!/bin/bash
# The first process of a node's PID namespace. When it ends, so does every pod of the node.
set -euo pipefail
dir=$1 address=$2 kubeconfig=$3 cgroup=$4
shift 4

for private in /run /var/log /var/lib/kubelet; do
  mkdir -p "$private"
  mount -n -t tmpfs tmpfs "$private"
done
# The remaining arguments are the paths on the node's disk, which outlast a reboot.
for kept in "$@"; do
  mkdir -p "$kept" "$dir/disk$kept"
  mount -n --bind "$dir/disk$kept" "$kept"
done

# A CNI that takes the machine for its own gets a root cgroup that holds only this node and its
# pods, and cannot change the kernel's settings.
if [[ -n $cgroup ]]; then
  mkdir -p "$cgroup/init" /run/node-cgroup
  echo $$ >"$cgroup/init/cgroup.procs"
  mount -n --bind "$cgroup" /run/node-cgroup
  mount -n --bind "$cgroup" "${cgroup%/*}"
  mount -n --bind -o ro /proc/sys/kernel /proc/sys/kernel
fi

# The kubelet rewrites these settings, which belong to the whole machine. It gets copies.
for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
  kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
  copy=/run/${setting##*/}
  cat "/proc/sys/$setting" >"$copy"
  mount -n --bind "$copy" "/proc/sys/$setting"
done
mount -n --make-rshared /

containerd --config "$dir/containerd.toml" >"$dir/containerd.log" 2>&1 &
until [[ -S /run/containerd/containerd.sock ]]; do
  kill -0 $!
  sleep 0.05
done
kubelet --config "$dir/kubelet.json" --kubeconfig "$kubeconfig" --node-ip "$address" \
  >"$dir/kubelet.log" 2>&1 &
wait -n
