#!/usr/bin/env bash
# Submits a grid as a Slurm job array, one shard a task, and a report job that follows however the array ends.
#
#   bash launch/slurm_grid.sh SHARDS WORKDIR --flagfile=configs/paper.flags
#
# SHARD_OPTIONS and REPORT_OPTIONS replace the sbatch options below. sbatch itself reads SBATCH_PARTITION,
# SBATCH_ACCOUNT and the like. The two job ids are printed.
set -euo pipefail
source "$(dirname "$0")/common.sh"

[[ $# -ge 2 && $1 =~ ^[1-9][0-9]*$ && $2 != -* ]] ||
  die "Usage: launch/slurm_grid.sh SHARDS WORKDIR [flags of biasvec run]"
shards=$1 workdir=$2
grid=(run "${@:3}" "--workdir=$workdir")
read -ra shard_options <<<"${SHARD_OPTIONS---gres=gpu:1 --cpus-per-task=4 --mem=32G --time=4:00:00}"
read -ra report_options <<<"${REPORT_OPTIONS---mem=8G --time=0:20:00}"
require_staged "${grid[@]}"

mkdir -p "$workdir/logs"
logs=${workdir//%/%%}/logs
array=$(BIASVEC_SHARDS=$shards submit --job-name=biasvec "--array=0-$((shards - 1))" \
  "--output=$logs/shard-%a.log" "${shard_options[@]}" -- biasvec "${grid[@]}")
report=$(submit --job-name=biasvec-report "--dependency=afterany:$array" \
  "--output=$logs/report.log" "${report_options[@]}" -- biasvec "${grid[@]}" --report_only)
echo "$array $report"
