#!/bin/bash
# Starts a kind cluster with Lodestone from target/dist/, and a container `lodestone-client` beside it.
set -euo pipefail
cd "$(dirname "$0")/../.."
network=lodestone

docker network create --ipv6 --subnet 203.0.113.0/24 --ip-range 203.0.113.0/25 \
  --subnet 2001:db8:113::/64 "$network"
KIND_EXPERIMENTAL_DOCKER_NETWORK=$network kind create cluster --config deploy/kind/cluster.yaml --wait 5m
for node in $(kind get nodes --name lodestone); do
  docker exec "$node" sh -c 'mountpoint -q /sys/fs/bpf || mount -t bpf bpf /sys/fs/bpf'
done
for image in lodestone toolbox; do
  kind load image-archive --name lodestone "target/dist/$image-image.tar"
done

# The client uses a node's image, which has curl and is already on this machine.
docker run --detach --name lodestone-client --network "$network" --entrypoint sleep \
  "$(docker inspect --format '{{.Config.Image}}' lodestone-control-plane)" infinity

# The agents use TC, because each uplink is a veth whose far end takes no frames from XDP.
helm install lodestone target/dist/lodestone-*.tgz --namespace lodestone-system --create-namespace \
  --set agent.hook=tc --set 'addresses={203.0.113.128/25,2001:db8:113::1:0/112}' --wait
