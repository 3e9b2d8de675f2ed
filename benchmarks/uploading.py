"""Time training that saves at intervals, with and without `checkpoint.upload` to a local S3 server.

The rank runs on one core, as it does beside a GPU, and the server on another.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import tenacity

from benchmarks.launcher import BIN, launch
from benchmarks.timing import SECONDS_HEADER, Comparison
from data_tools.generators import conversations
from data_tools.packing.writer import PackOptions, write_dataset
from ds_train.data.loader import training_batches
from ds_train.distributed.launch import free_port
from ds_train.distributed.ranks import Ranks
from ds_train.engines.chat.engine import ChatEngine
from ds_train.recipe.loading import load_recipe
from ds_train.run.folder import Run
from ds_train.run.restore import download_start
from ds_train.run.uploader import Uploader
from ds_train.trainer import Trainer
from ds_train.training.resume import begin
from ds_train.util.units import bytes_text

_ROUNDS = 5
_SECONDS_PER_SAVE = 15.0
# A Llama of 25M parameters, whose checkpoint is 400 MB.
_SETTINGS = [
    "size={width: 512, layers: 6, heads: 8}",
    "train={steps: 1000000, global_batch: 1, micro_batch: 1}",
    "checkpoint={every: 0, keep: 1}",
    "log.tensorboard=false",
]
_WITHOUT = "no upload"
_SPARE_CORE = "Training between saves, uploading on another core"
_SAME_CORE = "Training between saves, uploading on the rank's own core"


def measure(folder: Path, *settings: str) -> Iterator[str]:
    """Run the comparison on one rank. `settings` change the recipe."""
    write_dataset(conversations.source("train", 256, 0), folder / "data", PackOptions())
    with _s3_server():
        launch("benchmarks.uploading", folder, 1, *settings)
    yield f"\n{SECONDS_HEADER}"
    yield (folder / "uploading.txt").read_text()


@contextmanager
def _s3_server() -> Iterator[None]:
    """Run moto's server with the bucket `runs` on the last core, and lead this process's children to it."""
    address = f"127.0.0.1:{free_port()}"
    command = [str(BIN / "moto_server"), "-H", "127.0.0.1", "-p", address.partition(":")[2]]
    before = dict(os.environ)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            os.sched_setaffinity(server.pid, [max(os.sched_getaffinity(0))])
            os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test", no_proxy="127.0.0.1")
            os.environ.update(AWS_ENDPOINT_URL=f"http://{address}", AWS_EC2_METADATA_DISABLED="true")
            os.environ.update(OMP_NUM_THREADS="1")
            retrying = tenacity.Retrying(wait=tenacity.wait_fixed(0.2), stop=tenacity.stop_after_delay(60))
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            retrying(direct.open, urllib.request.Request(f"http://{address}/runs", method="PUT")).close()
            yield
        finally:
            server.kill()
            os.environ.clear()
            os.environ.update(before)


class _Race:
    """One job, whose stretches from save to save take turns at uploading."""

    def __init__(self, run: Run, trainer: Trainer, cores: list[int]) -> None:
        self._run = run
        self._trainer = trainer
        self._cores = cores
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.upload_cpu_seconds: list[float] = []
        self.late_uploads = 0
        self._steps = 3
        self._time_stretch()
        self._steps = max(1, round(_SECONDS_PER_SAVE * self._steps / self._time_stretch(save=False)))

    def take_turn(self, name: str) -> None:
        """Time one stretch, with the uploading process on the cores that `name` says."""
        if name == _WITHOUT:
            self.seconds[name].append(self._time_stretch())
            return
        with Uploader(self._run, self._trainer.ranks) as uploader:
            uploader.start()
            while uploader.uploaded_step != self._trainer.saver.saved_step:  # Its imports are not timed.
                time.sleep(0.1)
            (worker,) = psutil.Process().children()
            for thread in worker.threads():
                os.sched_setaffinity(thread.id, self._cores[:1] if name == _SAME_CORE else self._cores[1:])
            before = sum(worker.cpu_times()[:2])
            self.seconds[name].append(self._time_stretch())
            self.upload_cpu_seconds.append(sum(worker.cpu_times()[:2]) - before)
            self.late_uploads += uploader.uploaded_step != self._trainer.saver.saved_step

    def _time_stretch(self, *, save: bool = True) -> float:
        """Take a step, save, and train on while the checkpoint is written and uploaded."""
        trainer = self._trainer
        self._train(1)
        started = time.perf_counter()
        if save:
            trainer.saver.save(trainer.state)
        self._train(self._steps)
        trainer.saver.finish()
        return time.perf_counter() - started

    def _train(self, count: int) -> None:
        trainer = self._trainer
        steps = range(trainer.state.step + 1, trainer.state.step + 1 + count)
        trainer.take_steps(training_batches(trainer.engine, trainer.mixture, steps, trainer.ranks))


def compare(folder: Path, settings: list[str], ranks: Ranks, cores: list[int]) -> Iterator[str]:
    """Yield a row for each place of the uploading process, and the times of an upload and a restore."""
    keys = [f"data.train={folder / 'data'}", f"run.dir={folder / 'run'}", "checkpoint.upload=s3://runs/a"]
    run = Run(load_recipe("chat/tiny", [*_SETTINGS, *keys, *settings]))
    names = [_WITHOUT, _SPARE_CORE, _SAME_CORE]
    with closing(Trainer(run, begin(run, ChatEngine, ranks), ChatEngine, ranks)) as trainer:
        race = _Race(run, trainer, cores)
        for turn in range(_ROUNDS):
            for name in names[turn % 3 :] + names[: turn % 3]:
                race.take_turn(name)
    for name in names[1:]:
        yield Comparison(name, race.seconds[name], _WITHOUT, race.seconds[_WITHOUT], None, is_cost=True).row()

    shutil.rmtree(run.folder)
    run.folder.mkdir()
    os.sched_setaffinity(0, cores)
    started = time.perf_counter()
    download_start(run, ranks)
    seconds = time.perf_counter() - started
    size = sum(path.stat().st_size for path in run.checkpoints()[0].rglob("*"))
    yield (
        f"\nA checkpoint of {bytes_text(size)} took {statistics.median(race.upload_cpu_seconds):.1f} s of "
        f"CPU time to upload, and {race.late_uploads} of {2 * _ROUNDS} uploads outlasted their stretch. "
        f"A fresh disk had the run back in {seconds:.1f} s."
    )


if __name__ == "__main__":
    scratch, *changes = (word for word in sys.argv[1:] if not word.startswith("--local_rank"))
    all_cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, all_cores[:1])
    with Ranks.join() as joined:
        Path(scratch, "uploading.txt").write_text(
            "\n".join(compare(Path(scratch), changes, joined, all_cores))
        )
