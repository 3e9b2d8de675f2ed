# Part of run.sh: one held-out conversation as the model sees it, and an answer to a new question.
use_export() {
    echo "== Showing a sample, and answering a question"
    ds-train show chat/demo "data.train=$out/data/val"
    ds-train predict "$out/export" "prompt=Spell the word garden backwards."
}
