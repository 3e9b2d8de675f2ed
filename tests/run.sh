#!/usr/bin/env bash
# Set up .venv, then lint, type-check and test. Options go to pytest; --full adds long matrices and learning runs.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
launch/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"

check_source() { ruff check . && ruff format --check . && mypy && lint-imports; }
python -m compileall -q data_tools ds_train  # Tests start many processes, even where none may write bytecode.
if (($#)); then
    check_source || exit
    exec pytest "$@"
fi

# Ranks spend much of their time waiting for each other. The other checks use that time, and give way to them.
with_ranks=(tests/distributed tests/launch)
log=$(mktemp) status=0
trap 'rm "$log"' EXIT
(
    renice 19 "$BASHPID" >/dev/null
    check_source || exit
    OMP_NUM_THREADS=1 pytest "${with_ranks[@]/#/--ignore=}"
) >"$log" 2>&1 &
pytest -p no:cacheprovider "${with_ranks[@]}" || status=$?
wait $! || status=$?
cat "$log"
exit "$status"
