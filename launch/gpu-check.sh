#!/usr/bin/env bash
# Check ds-train on this machine's GPUs, and write one report. It takes hours; PARTS chooses among the sections.
# Usage: [PARTS="doctor precisions layouts resume plan benchmarks"] launch/gpu-check.sh [REPORT.md]
set -uo pipefail
report=$(realpath -m "${1:-gpu-report.md}")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
launch/setup.sh dev || exit
export PATH="$PWD/.venv/bin:$PATH"

tests() { pytest --full -q -rfEs --tb=short "$@"; }
run_doctor() { ds-train doctor --ranks "$(python -c 'import torch; print(torch.cuda.device_count() or 2)')"; }
run_precisions() { tests tests/integration/test_precisions.py -v; }
run_layouts() { tests tests/integration -k "every_layout or compiled or waits_for_the_device"; }
run_resume() { tests tests/integration -k "resume"; }
run_plan() { tests tests/integration/test_plan_measured.py; }
run_benchmarks() {
    python -m benchmarks --only trainer step masked-image touch-align video-seg polygon checkpoints agreement \
        rival steadiness
}

parts=(${PARTS:-doctor precisions layouts resume plan benchmarks})
for part in "${parts[@]}"; do
    declare -F "run_$part" >/dev/null || { echo "error: PARTS has $part, which is no section" >&2; exit 2; }
done
gpus=$(nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader 2>/dev/null) ||
    gpus="No NVIDIA GPU was found."
printf '# GPU check\n\n%s, commit %s\n\n%s\n' "$(date -I)" "$(git describe --always --dirty 2>&-)" "$gpus" \
    >"$report" || exit

status=0 output=$(mktemp)
trap 'rm "$output"' EXIT
for part in "${parts[@]}"; do
    echo "== $part"
    SECONDS=0 verdict=passed
    "run_$part" 2>&1 | tee "$output" || verdict=FAILED status=1
    printf '\n## %s: %s in %d s\n\n````\n%s\n````\n' "$part" "$verdict" "$SECONDS" "$(<"$output")" >>"$report"
done
grep '^## ' "$report"
echo "The report is $report"
exit "$status"
