#!/usr/bin/env bash
# Set up .venv, then lint, type-check and test. Options go to pytest; --full adds long matrices and learning runs.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
launch/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"

ruff check .
ruff format --check .
mypy
lint-imports
python -m compileall -q data_tools ds_train  # Tests start many processes, even where none may write bytecode.
pytest "$@"
