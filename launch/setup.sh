#!/usr/bin/env bash
# Create .venv and install ds-train into it, unless that is already done. Arguments name extras, such as dev.
# The argument `data` installs only what ds-shard and ds-ckpt need, with S3 and without torch or DeepSpeed.
# PRECOMPILE=no leaves each module to be compiled when it is first imported.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

extras=$(IFS=,; echo "$*")
stamp=".venv/installed-${extras:-base}"
wanted="$PWD $(cat setup.py requirements-data.txt constraints.txt | cksum)"
[[ -f $stamp && $(<"$stamp") == "$wanted" ]] && exit 0

if [[ ! -x .venv/bin/pip ]]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "error: ds-train needs Python 3.11 or newer; name one with PYTHON=..." >&2
        exit 1
    fi
    "$python" -m venv .venv
fi

echo "Installing into .venv (a few minutes; details in .venv/install.log)" >&2
install() { .venv/bin/pip install --no-compile --constraint constraints.txt "$@"; }
install_all() {
    if [[ $extras == data ]]; then
        install --requirement requirements-data.txt s3fs && install --no-deps --editable .
    else
        # torch goes first, because DeepSpeed's build looks for it.
        install torch && install --editable ".${extras:+[$extras]}"
    fi
}
if ! install_all >.venv/install.log 2>&1; then
    tail -n 30 .venv/install.log >&2
    exit 1
fi
if [[ ${PRECOMPILE:-yes} != no ]]; then
    # pip would compile on one core. Some packages hold files that are not meant to compile.
    .venv/bin/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib >/dev/null 2>&1 || true
fi
echo "$wanted" >"$stamp"
