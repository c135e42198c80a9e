#!/usr/bin/env bash
# Runs its arguments as a Slurm job that saves its state and returns to the queue when it has to stop.
#
#   sbatch launch/job.sbatch [NAME=VALUE ...] COMMAND ...
#
# USR1 comes two minutes before the time limit, and the job requeues itself. TERM comes on pre-emption, when
# Slurm does the requeueing, and on scancel, when there should be none. Either way the command is sent
# USR1, on which biasvec checkpoints.
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -uo pipefail

while [[ $1 =~ ^[A-Z_][A-Z0-9_]*= ]]; do
  export "${1?}"
  shift
done
# Left to choose, JAX would use the CPU of a node whose driver has failed.
[[ -z ${SLURM_JOB_GPUS:-}${SLURM_GPUS_ON_NODE:-} ]] || export JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu}
# Some releases of srun do not inherit --cpus-per-task.
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
if [[ -n ${BIASVEC_SHARDS:-} ]]; then
  set -- "$@" "--shard=$SLURM_ARRAY_TASK_ID/$BIASVEC_SHARDS"
fi

requeue=false stopping=false child=
stop() {
  stopping=true
  [[ -z $child ]] || kill -USR1 $child
}
# The traps come first: a signal between the command's start and them would end this script and orphan the command.
trap 'requeue=true; stop' USR1
# Under proctrack/cgroup, only this script gets TERM. It is not passed on as it is, as srun would kill its tasks.
trap stop TERM
"$@" &
child=$!
if $stopping; then stop; fi

# A signal ends `wait` early, so wait until the child is really gone.
while kill -0 $child 2>/dev/null; do
  wait $child
done
wait $child
status=$?

if $requeue && ((status != 0)); then
  # The bare id of an array's last task would stand for the whole array.
  scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
fi
exit $status
