# shellcheck shell=bash
# Shared by the scripts in this folder.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=${BIASVEC_VENV:-$ROOT/.venv}
PATH=$PATH:$VENV/bin

die() {
  echo "Error: $*" >&2
  exit 2
}

# Makes the virtual environment and installs the project with the extras in $1, unless that is already done.
install_into_venv() {
  local stamp=$VENV/installed$1
  if [[ ! -x $VENV/bin/pip ]]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
      die "Python 3.11 or later is needed. Name one, as PYTHON=python3.12."
    "${PYTHON:-python3}" -m venv "$VENV"
  fi
  if ! cmp -s "$ROOT/setup.py" "$stamp"; then
    echo "Installing into $VENV" >&2
    "$VENV/bin/pip" install --quiet --editable "$ROOT$1" >&2
    cp "$ROOT/setup.py" "$stamp"
  fi
}

# Prints the GPUs that may be used, one a line, as CUDA_VISIBLE_DEVICES takes them.
visible_gpus() {
  if [[ -n ${CUDA_VISIBLE_DEVICES+set} ]]; then
    # As CUDA reads it: the list ends before the first entry that is no device, such as -1. An empty one hides all.
    tr , '\n' <<<"${CUDA_VISIBLE_DEVICES// /}" | awk '!/^([0-9]+$|GPU-|MIG-)/ { exit } { print }'
  else
    # A GPU that is split by MIG is followed by its instances, and only those can be used.
    { nvidia-smi -L 2>/dev/null || true; } | sed -n 's/.*(UUID: \(.*\))$/\1/p' |
      awk '/^MIG-/ { whole = ""; print; next } whole { print whole } { whole = $0 } END { if (whole) print whole }'
  fi
}

# Submits `job.sbatch` with the sbatch options before `--` and the command after it, and prints the job's id.
# A site or an option can stop Slurm from exporting the environment, so the settings that a job needs go as arguments.
submit() {
  local options=() settings=() name id
  while [[ $1 != -- ]]; do
    options+=("$1")
    shift
  done
  for name in $(compgen -e); do
    case $name in
    BIASVEC_* | JAX_* | XLA_* | HF_HOME | HF_HUB_CACHE | HF_HUB_OFFLINE | XDG_CACHE_HOME | PATH | PYTHONPATH)
      settings+=("$name=${!name}")
      ;;
    esac
  done
  id=$(sbatch --parsable --export=ALL "${options[@]}" "$ROOT/launch/job.sbatch" "${settings[@]}" "${@:2}") || return
  echo "${id%%;*}"
}

# Runs a biasvec command dry and offline, as a compute node will see it, and keeps the job offline too.
require_staged() {
  export HF_HUB_OFFLINE=1
  JAX_PLATFORMS=cpu biasvec "$@" --dry_run >&2 || die "Nothing was launched."
}
