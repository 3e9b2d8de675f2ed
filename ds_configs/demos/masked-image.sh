# Part of run.sh: a tokenizer, its token cache, both phases of the generator, and samples.
train_task() {
    train tiny-tokenizer tokenizer train.steps=400
    echo "== Encoding the pictures once"
    [[ -f $out/tokens/manifest.json ]] || ds-train cache "$task/demo" "$out/data/train" "$out/tokens" \
        "tokenizer.weights=$out/tokenizer" "${overrides[@]}" --crops 2 --ranks "$ranks"
    echo "== Training the next-scale phase"
    train demo next-scale "data.train=$out/tokens" "tokenizer.weights=$out/tokenizer"
    echo "== Training the masked phase"
    train demo run "data.train=$out/tokens" "init.weights=$out/next-scale" objective.phase=masked train.steps=100
}

use_export() {
    echo "== Sampling"
    ds-train predict "$out/export" "out=$out/samples.png" overwrite=true
}
