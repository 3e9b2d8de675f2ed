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

# Checks that only compute use the time that the others leave idle.
patient=(tests/unit)
log=$(mktemp) status=0
trap 'rm "$log"' EXIT
(
    chrt --idle --pid 0 "$BASHPID" || true
    check_source || status=$?
    OMP_NUM_THREADS=1 pytest -p no:cacheprovider "${patient[@]}" && exit "$status"
) >"$log" 2>&1 &
pytest "${patient[@]/#/--ignore=}" || status=$?
wait $! || status=$?
cat "$log"
exit "$status"
