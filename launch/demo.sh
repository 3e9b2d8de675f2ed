#!/usr/bin/env bash
# Install, generate data, train on two ranks, evaluate and export. Usage: launch/demo.sh [TASK [key=value ...]]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
launch/setup.sh
export PATH="$PWD/.venv/bin:$PATH"

task=${1:-video-text}
out=runs/demo/$task
overrides=("${@:2}")
ds-train recipes "$task/demo" "${overrides[@]}" >/dev/null
# The ranks run on the CPU if there is no GPU. A lone GPU takes a lone rank.
ranks=$(python -c 'import torch; print(min(2, torch.cuda.device_count() or 2))')

train() { # RECIPE FOLDER [key=value ...]
    ds-train train "$task/$1" "run.dir=$out/$2" "data.train=$out/data/train" "data.val=$out/data/val" \
        "${@:3}" "${overrides[@]}" --ranks "$ranks"
}
# A task's own file may replace these. The first must end with a run in $out/run.
train_task() { train demo run; }
use_export() { :; }
[[ ! -f launch/demos/$task.sh ]] || source "launch/demos/$task.sh"

echo "== Generating data"
[[ -f $out/data/val/manifest.json ]] || ds-shard generate "$task" "$out/data" --train 4096 --val 256 --overwrite

echo "== Training"
train_task

echo "== Exporting"
ds-ckpt export "$out/run" "$out/export" --overwrite

echo "== Evaluating the export on held-out data"
ds-train eval "$out/export" --out "$out/results.json"
use_export

cat <<END
== Done. In $PWD/$out:
  results.json        held-out metrics
  run/metrics.jsonl   the loss curve (or: .venv/bin/tensorboard --logdir $out/run)
  run/checkpoints/    ZeRO checkpoints
  export/             safetensors, for ds-train eval and predict
END
