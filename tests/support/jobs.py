"""Run a task, usually the toy one, as users run a job: in processes that can be signalled."""

import os
import signal
import subprocess
import tempfile
import time
import uuid
from contextlib import suppress

import psutil

from ds_train.checkpoint.saved import SavedModel
from ds_train.recipe.loading import dump_recipe
from tests.support.helpers import (
    BIN,
    ROOT,
    command,
    curve,
    is_alive,
    launcher_options,
    need_ranks,
    wait_until,
)


def recipe_file(recipe):
    file = recipe.run.dir.with_name(f"{uuid.uuid4().hex}.yaml")
    file.write_text(dump_recipe(recipe))
    return file


class Started:
    """A command, and all that it starts."""

    def __init__(self, *arguments, **variables):
        self._mark = uuid.uuid4().hex
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed with the job)
        self.process = subprocess.Popen(
            list(map(str, arguments)),
            cwd=ROOT,
            env={**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", "TEST_JOB": self._mark, **variables},
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for other in self.processes():  # torchrun gives each rank a group of its own.
            with suppress(psutil.NoSuchProcess):
                other.kill()
        self.process.wait()
        print(self.output)
        self._log.close()

    @property
    def output(self):
        self._log.seek(0)
        return self._log.read()

    def processes(self):
        """All that this job started, orphans too."""
        every = psutil.process_iter(["environ"])
        return [
            one
            for one in every
            if (one.info["environ"] or {}).get("TEST_JOB") == self._mark and is_alive(one)
        ]

    def rank(self, number):
        return min(
            (one for one in self.processes() if one.environ().get("RANK") == str(number)),
            key=psutil.Process.create_time,
        )

    def reach(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output

    def wait(self):
        """The exit status, once nothing of the job is left."""
        status = self.process.wait(180)
        wait_until(lambda: not self.processes(), 60)
        return status


class Job(Started):
    def __init__(self, recipe, ranks, *overrides, launcher=False):
        need_ranks(ranks)
        start = (
            [BIN / "deepspeed", *launcher_options(ranks), "--module"] if launcher else [BIN / "python", "-m"]
        )
        own = [] if launcher else ["--ranks", str(ranks)]
        self.folder = recipe.run.dir
        super().__init__(*start, "ds_train", "train", recipe_file(recipe), *overrides, *own)


def check_killed_run_resumes(settings, run, reference):
    """For a real task's run of twenty steps."""
    arguments = ["train", *settings, "checkpoint.every=4"]
    with subprocess.Popen([BIN / "ds-train", *arguments], stderr=subprocess.DEVNULL) as job:
        # Saves are written in the background, so step 6 does not prove that step 4 is saved.
        metrics, latest = run / "metrics.jsonl", run / "checkpoints" / "latest"
        while job.poll() is None and not (latest.exists() and metrics.read_text().count("\n") >= 6):
            time.sleep(0.05)
        started = psutil.Process(job.pid).children(recursive=True)
        os.kill(job.pid, signal.SIGKILL)
    deadline = time.monotonic() + 30
    while (alive := [rank for rank in started if is_alive(rank)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert started and not alive
    assert 4 <= SavedModel.find(run).header["step"] < 20

    assert "resuming from" in command("ds-train", *arguments).stderr
    for key in ("step", "loss", "epoch_mean/loss", "eval/val/loss"):
        assert curve(run, key) == curve(reference, key)
