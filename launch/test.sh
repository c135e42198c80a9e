#!/usr/bin/env bash
# Installs into .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/common.sh"

install_into_venv "[test]"
cd "$ROOT"
exec "$VENV/bin/python" -m pytest --numprocesses=2 --dist=loadfile "$@"
