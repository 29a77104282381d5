#!/usr/bin/env bash
# Runs test_ray.py on a Ray cluster of two nodes, each in a network namespace of its own, and counts
# the bytes on the link between them. Needs root, and the test tools on the path.
# With arguments, it runs that command on the first node instead.
set -euo pipefail
cd "$(dirname "$0")/../.."

files=$(mktemp -d)
finish() {
  for node in 1 2; do
    ip netns pids "warmline$node" | xargs -r kill -9
    ip netns delete "warmline$node"
  done
  rm -rf "$files"
}
on() { ip netns exec "warmline$1" "${@:2}"; }

ip netns add warmline1
ip netns add warmline2
trap finish EXIT
ip link add link1 netns warmline1 type veth peer name link2 netns warmline2
for node in 1 2; do
  on $node ip address add "10.77.0.$node/24" dev "link$node"
  on $node ip link set "link$node" up
  on $node ip link set lo up
  on $node ip route add default dev "link$node" # by which Ray finds a node's address
done

export HF_HUB_OFFLINE=1 RAY_ADDRESS=10.77.0.1:6379
each=(--num-cpus 1 --object-store-memory 100000000 --disable-usage-stats)
on 1 ray start --head --node-ip-address 10.77.0.1 --include-dashboard false --temp-dir "$files" "${each[@]}" >/dev/null
on 2 ray start --address "$RAY_ADDRESS" --node-ip-address 10.77.0.2 "${each[@]}" >/dev/null

(($#)) || set -- pytest tests/backends/distributed/test_ray.py
on 1 "$@"
echo "The second node sent $(on 2 cat /sys/class/net/link2/statistics/tx_bytes) bytes over the link."
