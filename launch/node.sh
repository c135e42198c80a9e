#!/usr/bin/env bash
# Runs a grid on this machine with one shard on each GPU, then writes the report.
#
#   bash launch/node.sh WORKDIR --flagfile=configs/paper.flags
#
# CUDA_VISIBLE_DEVICES chooses the GPUs or MIG instances. Each shard's log is in WORKDIR/logs.
set -euo pipefail
source "$(dirname "$0")/common.sh"

[[ $# -ge 1 && $1 != -* ]] || die "Usage: launch/node.sh WORKDIR [flags of biasvec run]"
workdir=$1
grid=(run "${@:2}" "--workdir=$workdir")

mapfile -t gpus < <(visible_gpus)
[[ ${#gpus[@]} -gt 0 ]] || die "No GPU was found. Set CUDA_VISIBLE_DEVICES, or use \`biasvec run\` on a CPU."
require_staged "${grid[@]}"
export JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu} # Left to choose, JAX would use the CPU if the driver has failed.

mkdir -p "$workdir/logs"
pids=()
trap 'kill -TERM "${pids[@]}" 2>/dev/null || true; wait; exit 143' INT TERM
for shard in "${!gpus[@]}"; do
  CUDA_VISIBLE_DEVICES=${gpus[shard]} biasvec "${grid[@]}" "--shard=$shard/${#gpus[@]}" \
    >>"$workdir/logs/shard-$shard.log" 2>&1 &
  pids+=($!)
done
echo "Started ${#gpus[@]} shards. \`biasvec status --workdir=$workdir\` shows their progress." >&2

status=0
for shard in "${!pids[@]}"; do
  wait "${pids[shard]}" || {
    echo "Shard $shard failed: see $workdir/logs/shard-$shard.log" >&2
    status=1
  }
done
biasvec "${grid[@]}" --report_only
exit $status
