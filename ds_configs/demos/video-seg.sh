# Part of run.sh: masks for the held-out clips, in Ref-YouTube-VOS's format.
use_export() {
    echo "== Segmenting"
    ds-train predict "$out/export" "out=$out/segmentation" overwrite=true
}
