#!/usr/bin/env bash
# Install, generate data, train on two ranks, evaluate and export. Usage: launch/demo.sh [TASK [key=value ...]]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
launch/setup.sh
export PATH="$PWD/.venv/bin:$PATH"

task=${1:-video-text}
out=runs/demo/$task
settings=("$task/demo" "data.train=$out/data/train" "data.val=$out/data/val" "run.dir=$out/run" "${@:2}")
ds-train recipes "${settings[@]}" >/dev/null

echo "== Generating data"
[[ -f $out/data/val/manifest.json ]] || ds-shard generate "$task" "$out/data" --train 4096 --val 256 --overwrite

echo "== Training"
# The ranks run on the CPU if there is no GPU. A lone GPU takes a lone rank.
ranks=$(python -c 'import torch; print(min(2, torch.cuda.device_count() or 2))')
ds-train train "${settings[@]}" --ranks "$ranks"

echo "== Exporting"
ds-ckpt export "$out/run" "$out/export" --overwrite

echo "== Evaluating the export on held-out data"
ds-train eval "$out/export" --out "$out/results.json"

cat <<END
== Done. In $PWD/$out:
  results.json        held-out metrics
  run/metrics.jsonl   the loss curve (or: .venv/bin/tensorboard --logdir $out/run)
  run/checkpoints/    ZeRO checkpoints
  export/             safetensors, for ds-train eval and predict
END
