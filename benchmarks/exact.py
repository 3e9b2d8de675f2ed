"""What `run.deterministic` costs on two ranks of one thread, for a Llama of 104M parameters."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import torch

from benchmarks.launcher import launch
from benchmarks.overhead import bare_loop, wait_for_all
from benchmarks.timing import SECONDS_HEADER, Comparison, race
from data_tools.generators import conversations, drawing
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.shards.record import Record
from ds_train.data.loader import training_batches
from ds_train.distributed.ranks import Ranks
from ds_train.engines.chat.engine import ChatEngine
from ds_train.recipe.loading import load_recipe
from ds_train.run.folder import Run
from ds_train.tracking.meter import Meter
from ds_train.trainer import Trainer
from ds_train.training.resume import begin

_ROUNDS = 5
_SETTINGS = [
    "size={width: 768, layers: 11, heads: 12}",
    "train.micro_batch=1",
    "optim.lr=1e-4",
    "checkpoint.every=0",
]
# Bytes do not depend on a row's length, and with short rows no activations dilute the memory's ratio.
_SIZED = ["precision=bf16", "max_length=32"]
# Each preset's micro-batches per rank. A timed micro-batch has 512 tokens.
_ACCUMULATION = {"zero1": 4, "zero2": 1, "zero3": 1}


def generate_data(folder: Path) -> None:
    """Write conversations to time steps on, and very short ones to size them on."""
    write_dataset(conversations.source("train", 1024, 0), folder / "chats", PackOptions())
    greetings = drawing.numbered_source(_greeting, "train", 64, 0, record_bytes=1024)
    write_dataset(greetings, folder / "greetings", PackOptions())


def _greeting(name: str) -> Record:
    messages = [{"role": role, "content": "Hi"} for role in ("user", "assistant")]
    return Record({"id": name, "messages": messages}, [])


def _timed_precision() -> str:
    """Return bf16, or fp32 on a CPU that only emulates it. Its slow products would hide every other cost."""
    return "bf16" if torch.cuda.device_count() or torch.cpu._is_avx512_bf16_supported() else "fp32"


def _open(stack: ExitStack, folder: Path, preset: str, ranks: Ranks, *keys: str, exact: bool) -> Trainer:
    """Build a trainer, which the stack closes."""
    own = [f"data.train={folder / 'chats'}", f"run.dir={folder / f'{preset}-{exact}'}", f"deepspeed={preset}"]
    own += [f"train.global_batch={_ACCUMULATION[preset] * ranks.world}", f"run.deterministic={exact}"]
    run = Run(load_recipe("chat/tiny", [*_SETTINGS, *own, *keys]))
    return stack.enter_context(closing(Trainer(run, begin(run, ChatEngine, ranks), ChatEngine, ranks)))


def _stepper(trainer: Trainer, *, bare: bool = False) -> Callable[[], None]:
    """Return a function that takes the next step, with the trainer or with a bare DeepSpeed loop."""
    ranks = trainer.ranks
    batches = list(training_batches(trainer.engine, trainer.mixture, range(1, _ROUNDS + 2), ranks))
    take = bare_loop(trainer) if bare else lambda micro_batches: trainer.take_steps([micro_batches])

    def step() -> None:
        torch.use_deterministic_algorithms(trainer.recipe.run.deterministic)
        take(batches.pop(0))
        wait_for_all(ranks)

    return step


def _times(folder: Path, ranks: Ranks) -> Iterator[str]:
    """Yield a row for each stage's step time, and one for the usual step against bare DeepSpeed."""
    precision = _timed_precision()
    key = f"precision={precision}"
    for preset, accumulation in _ACCUMULATION.items():
        with ExitStack() as stack:
            usual = _open(stack, folder, preset, ranks, key, exact=False)
            rivals = {
                "usual": _stepper(usual),
                "exact": _stepper(_open(stack, folder, preset, ranks, key, exact=True)),
            }
            if preset == "zero2":
                rivals["bare"] = _stepper(usual, bare=True)
            times = race(rivals, _ROUNDS)
        del usual, rivals
        gc.collect()
        name = f"Exact step, {preset}, {accumulation} per rank, {precision}"
        yield Comparison(name, times["exact"], "usual", times["usual"], None, is_cost=True).row()
        if "bare" in times:
            name = f"Usual step, {preset}"
            yield Comparison(name, times["usual"], "bare DeepSpeed", times["bare"], None, is_cost=True).row()


def _sizes(folder: Path, preset: str, ranks: Ranks, *, exact: bool) -> str:
    """Return the bytes that a rank sends in its second step, and the most memory that any rank has had."""
    with ExitStack() as stack:
        keys = [*_SIZED, f"data.train={folder / 'greetings'}"]
        step = _stepper(_open(stack, folder, preset, ranks, *keys, exact=exact))
        step()
        before = psutil.Process().io_counters().write_chars  # It counts what is written to sockets.
        step()
        sent = psutil.Process().io_counters().write_chars - before
        peak = max(ranks.gather(Meter(ranks.device).read().peak_bytes))
    return f"{max(ranks.gather(sent))} {peak}"


def measure(folder: Path) -> Iterator[str]:
    """Time both modes in one process, and then size each in a process of its own."""
    generate_data(folder)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # For every side, as `ds-train` sets it on a CPU.
    launch(__name__, folder, 2, "times")
    yield f"\n{SECONDS_HEADER}\n{(folder / 'result').read_text()}"
    yield "\n| | Sent per step, MB | Usual | Ratio | Peak memory, MB | Usual | Ratio |\n" + "|---" * 7 + "|"
    for preset in _ACCUMULATION:
        figures = []
        for mode in ("exact", "usual"):
            launch(__name__, folder, 2, f"{preset}/{mode}")
            figures.append([int(word) / 1e6 for word in (folder / "result").read_text().split()])
        cells = (
            f"{exact:,.0f} | {usual:,.0f} | {exact / usual:.2f}×"
            for exact, usual in zip(*figures, strict=True)
        )
        yield f"| {preset} | {' | '.join(cells)} |"


if __name__ == "__main__":
    scratch = Path(sys.argv[-2])
    part, _, mode = sys.argv[-1].partition("/")
    with Ranks.join(deterministic=True) as joined:
        result = (
            _sizes(scratch, part, joined, exact=mode == "exact")
            if mode
            else "\n".join(_times(scratch, joined))
        )
        if joined.is_rank_zero:
            (scratch / "result").write_text(result)
