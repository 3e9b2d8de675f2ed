# Part of run.sh: a search through the held-out pictures.
use_export() {
    echo "== Searching the held-out pictures"
    ds-train predict "$out/export" "data=$out/data/val" "text=a large red disc" top=3
}
