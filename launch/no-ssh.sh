#!/usr/bin/env bash
# Start this machine's share of a job. Run it on every machine, each with its own NODE_RANK from 0.
# Usage: launch/no-ssh.sh NODES NODE_RANK NODE_0[:PORT] train RECIPE [key=value ...]
set -euo pipefail
(($# >= 4)) || { sed -n '2,3s/^# //p' "$0" >&2; exit 2; }
PATH=$PATH:$(dirname "${BASH_SOURCE[0]}")/../.venv/bin

exec ds-train --nodes "$1" --node-rank "$2" --master "$3" "${@:4}"
