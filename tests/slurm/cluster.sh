#!/usr/bin/env bash
# Runs a one-node Slurm on loopback, with its state in the folder $1, until standard input closes.
# Start it as root under `unshare -n -u`, so that it has a network and a host name of its own.
set -euo pipefail
state=$1

ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm's resolver wants an address other than 127.0.0.1.
hostname localhost

mkdir -p "$state/spool" "$state/saved"
cat >"$state/slurm.conf" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation=$state/saved
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:2
PartitionName=test Nodes=localhost Default=YES State=UP
CONF
export SLURM_CONF=$state/slurm.conf
# Two stand-ins for GPUs, which Slurm hands out and nothing opens.
mknod "$state/gpu0" c 1 3
mknod "$state/gpu1" c 1 5
echo "Name=gpu File=$state/gpu[0-1]" >"$state/gres.conf"

head -c 128 /dev/urandom >"$state/munge.key"
chmod 600 "$state/munge.key"
trap 'scancel --signal=KILL --full --partition=test || true; kill $(jobs -p); wait' EXIT
munged --foreground --force "--key-file=$state/munge.key" "--socket=$state/munge.socket" \
  "--pid-file=$state/munged.pid" "--seed-file=$state/munged.seed" >"$state/munged.log" 2>&1 &
until [[ -S $state/munge.socket ]]; do sleep 0.1; done
slurmctld -D >"$state/slurmctld.log" 2>&1 &
slurmd -D -N localhost >"$state/slurmd.log" 2>&1 &

for _ in {1..60}; do
  if [[ $(sinfo --noheader --format=%t 2>/dev/null) == idle ]]; then
    echo ready
    cat >/dev/null
    exit
  fi
  sleep 0.5
done
tail "$state"/*.log >&2
exit 1
