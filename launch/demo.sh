#!/usr/bin/env bash
# Install, generate data, train on two ranks, evaluate and export. Usage: launch/demo.sh [TASK [key=value ...]]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
launch/setup.sh
exec .venv/bin/ds-train demo "$@"
