#!/usr/bin/env bash
# Set up .venv, then lint, type-check, build the docs and test.
# Arguments go to pytest; --full adds long matrices and learning runs.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# Tests start many processes. Each module is compiled when the first of them imports it.
unset PYTHONDONTWRITEBYTECODE
PRECOMPILE=no launch/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

check_source() {
    local status=0
    ruff check . || status=$?
    ruff format --check . || status=$?
    mypy || status=$?
    lint-imports || status=$?
    mkdocs build --strict --site-dir "$scratch/site" || status=$?
    return "$status"
}

run_tests() {
    if [[ " $* " == *" --full "* ]]; then
        pytest "$@"  # One at a time, because a learning run uses every core.
        return
    fi
    # Integration tests are collected first and keep their place, so the short unit tests fill in at the end.
    local cores
    cores=$(env -u OMP_NUM_THREADS nproc)
    OMP_NUM_THREADS=1 pytest --numprocesses "$((cores < 8 ? cores : 8))" --dist loadgroup --no-loadscope-reorder "$@"
}

check_source >"$scratch/source.log" 2>&1 &
status=0
run_tests "$@" || status=$?
wait $! || status=$?
cat "$scratch/source.log"
((status == 0)) && echo "All checks passed." || echo "Some checks failed; see above." >&2
exit "$status"
