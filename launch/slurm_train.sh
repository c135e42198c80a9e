#!/usr/bin/env bash
# Submits one training job over several nodes, with one process for each GPU.
#
#   bash launch/slurm_train.sh NODES GPUS_PER_NODE --model=google-bert/bert-base-uncased --out=runs/tuned
#
# --out must be on a file system that all nodes share. TRAIN_OPTIONS replaces the sbatch options below.
# The job id is printed.
set -euo pipefail
source "$(dirname "$0")/common.sh"

[[ $# -ge 2 && $1 =~ ^[1-9][0-9]*$ && $2 =~ ^[1-9][0-9]*$ ]] ||
  die "Usage: launch/slurm_train.sh NODES GPUS_PER_NODE [flags of biasvec train]"
read -ra options <<<"${TRAIN_OPTIONS---gres=gpu:$2 --cpus-per-task=4 --mem-per-cpu=8G --time=4:00:00}"
# JAX gives each task the GPU of its number on the node, and NCCL connects them, so every task must see them all.
hides_gpus='--(gpus-per-task|ntasks-per-gpu|tres-per-task[= ][^ ]*gpu)'
[[ ! ${options[*]} =~ $hides_gpus && -z ${SBATCH_GPUS_PER_TASK:-} ]] ||
  die "Asking for GPUs by the task hides them from JAX and NCCL. Use --gres=gpu:$2 or --gpus-per-node=$2."
require_staged train "${@:3}"

submit --job-name=biasvec-train "--nodes=$1" "--ntasks-per-node=$2" "${options[@]}" \
  -- srun --export=ALL biasvec train "${@:3}" --distributed
