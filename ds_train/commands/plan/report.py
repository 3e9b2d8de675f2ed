"""Format a plan as text."""

from collections.abc import Callable, Iterator
from typing import Any

from ds_train.util.units import bytes_text, scaled

_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "weights": ("Weights", bytes_text),
    "gradients": ("Gradients", bytes_text),
    "optimizer": ("Optimizer", bytes_text),
    "activations": ("Activations", bytes_text),
    "buffers": ("Buffers", bytes_text),
    "total": ("Memory per GPU", bytes_text),
    "fits": ("Fits", lambda fits: "yes" if fits else "no"),
    "largest_micro_batch": ("Largest micro-batch", "{:,}".format),
    "host": ("Host memory per GPU", bytes_text),
    "sent_per_step": ("Sent per GPU and step", bytes_text),
    "filler_share": ("Filler waste", "{:.0%}".format),
    "checkpoint": ("Checkpoint", bytes_text),
    "stored_once": ("Frozen weights, once", bytes_text),
}


def report(plan: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that show the result of `Planner.plan`."""
    own = next(iter(plan["presets"].values()))
    yield "{parameters:,} parameters in {precision}, of which {trained_parameters:,} train".format(**plan)
    yield (
        f"{plan['gpus']:,} × {bytes_text(plan['memory'])}; a batch of {plan['global_batch']:,} in "
        f"micro-batches of {own['micro_batch']}, {own['accumulation']} per GPU and step"
        + (", recomputing activations" if own["checkpoint_activations"] else "")
    )
    if plan["flops_per_step"]:
        whole = f", and {scaled(plan['flops'], 'FLOPs')} in {plan['steps']:,} steps" if plan["flops"] else ""
        yield f"{scaled(plan['flops_per_step'], 'FLOPs')} per step{whole}"
    if plan["generated_data"]:
        yield "Samples are generated ones; pass data.train=DATASET for your own shapes and length"
    yield ""
    yield from _table(plan["presets"])
    yield ""
    best = plan["recommended"]
    if best:
        yield (
            f"Recommended: deepspeed={best['deepspeed']} train.micro_batch={best['micro_batch']} "
            f"train.checkpoint_activations={str(best['checkpoint_activations']).lower()}"
        )
        yield f"That takes {bytes_text(best['total'])} per GPU, with {best['filler_share']:.0%} filler waste."
        if best["micro_batch"] != own["micro_batch"]:
            yield "Another micro-batch gives another run: dropout, batch statistics and negatives follow it."
    elif own["activations"]:
        yield "Nothing fits. Use more or larger GPUs, a 16-bit precision, or smaller inputs."


def _table(presets: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Yield the lines of a table with a column for each preset."""
    rows = [["", *presets]]
    for key, (label, show) in _ROWS.items():
        rows.append(
            [label, *("?" if preset[key] is None else show(preset[key]) for preset in presets.values())]
        )
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for label, *cells in rows:
        yield "  ".join([label.ljust(label_width), *map(str.rjust, cells, widths)])
