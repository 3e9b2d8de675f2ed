# Part of run.sh: outlines for the held-out tiles, as COCO results.
use_export() {
    echo "== Outlining"
    ds-train predict "$out/export" "out=$out/buildings" overwrite=true
}
