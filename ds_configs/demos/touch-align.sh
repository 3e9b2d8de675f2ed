# Part of run.sh: both stages, and embeddings of the held-out presses.
train_task() {
    train tiny-stage1 stage1 train.steps=100
    echo "== Aligning with photos and captions, and across sensors"
    train demo run "init.weights=$out/stage1"
}

use_export() {
    echo "== Embedding"
    ds-train predict "$out/export" "out=$out/embeddings.npz" overwrite=true
}
