#!/usr/bin/env bash
# Check ds-train on this machine's GPUs, and write one report. It needs no network once ds-train is installed.
# Each part is stopped after ten minutes, and the most telling come first. With one GPU, ranks share it.
# Usage: [PARTS="tasks resume ..."] launch/gpu-check.sh [REPORT.md]
set -uo pipefail
report=$(realpath -m "${1:-gpu-report.md}")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[[ -d .venv ]] && export PATH="$PWD/.venv/bin:$PATH"
if ! command -v ds-train >/dev/null || ! command -v pytest >/dev/null; then
    launch/setup.sh dev || exit
    export PATH="$PWD/.venv/bin:$PATH"
fi
export HF_HUB_OFFLINE=1

tests="pytest --full -q -rfEs --tb=short"
exact="$tests tests/integration/test_exact.py -k"
recipes="python -m benchmarks.full_size --cases"
declare -A commands=(
    [tasks]="$exact 'every_task_keeps and bf16'"
    [resume]="$exact 'small_models or offloading or (200_steps and chat)'"
    [language]="$recipes chat/1b image-text/finetune"
    [generators]="$recipes masked-image/d16 masked-image/d20 masked-image/d24 masked-image/d30"
    [video]="$recipes video-text/base video-seg/joint"
    [others]="$recipes masked-image/tokenizer touch-align/vit-l14-stage1 touch-align/vit-l14 polygon/vit-s8"
    [doctor]="ds-train doctor --ranks 2"
    [usual]="$exact 'usual'"
    [kernels]="$tests tests/unit/toolkit/test_attention.py tests/unit/zero/test_updates.py tests/integration/test_optimizers.py"
    [compiling]="$tests tests/integration/test_compiling.py -k 'plain_results and fp32'"
    [fp16]="$exact 'every_task_keeps and fp16'"
    [formulations]="python -m benchmarks --only step captioning masked-image touch-align video-seg polygon"
)
order="tasks resume language generators video others doctor usual kernels compiling fp16 formulations"
parts=(${PARTS:-$order})
for part in "${parts[@]}"; do
    [[ -v commands[$part] ]] || { echo "error: PARTS has $part, which is none of: $order" >&2; exit 2; }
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
    timeout --kill-after 10 580 bash -c "${commands[$part]}" 2>&1 </dev/null | tee "$output" || verdict=FAILED status=1
    ((SECONDS < 580)) || verdict="STOPPED at its time limit"
    printf '\n## %s: %s in %d s\n\n````\n%s\n````\n' "$part" "$verdict" "$SECONDS" "$(<"$output")" >>"$report"
done
grep '^## ' "$report"
echo "The report is $report"
exit "$status"
