# The steps of `ds-train demo`. Usage: bash run.sh TASK OUT RANKS [key=value ...]
set -euo pipefail
task=$1 out=$2 ranks=$3 overrides=("${@:4}")

train() { # RECIPE FOLDER [key=value ...]
    ds-train train "$task/$1" "run.dir=$out/$2" "data.train=$out/data/train" "data.val=$out/data/val" \
        "${@:3}" "${overrides[@]}" --ranks "$ranks"
}
# A task's own file may replace these. The first must end with a run in $out/run.
train_task() { train demo run; }
use_export() { :; }
own=$(dirname "${BASH_SOURCE[0]}")/$task.sh
[[ ! -f $own ]] || source "$own"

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
== Done. In $out:
  results.json        held-out metrics
  run/metrics.jsonl   the loss curve (or: tensorboard --logdir $out/run)
  run/checkpoints/    ZeRO checkpoints
  export/             safetensors, for ds-train eval and predict
END
