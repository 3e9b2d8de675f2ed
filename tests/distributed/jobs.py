"""Run the toy task as users run a job: through the command line, in processes that can be signalled."""

import os
import signal
import subprocess
import tempfile
import uuid
from contextlib import suppress

import psutil

from ds_train.recipe import dump_recipe
from tests.support import BIN, ROOT, is_alive, launcher_options, need_ranks, wait_until


class Job:
    def __init__(self, recipe, ranks, *overrides, launcher=False):
        need_ranks(ranks)
        self.folder, self._mark = recipe.run.dir, uuid.uuid4().hex
        file = self.folder.with_name(f"{self._mark}.yaml")
        file.write_text(dump_recipe(recipe))
        start = (
            [BIN / "deepspeed", *launcher_options(ranks), "--module"] if launcher else [BIN / "python", "-m"]
        )
        arguments = [
            "tests.distributed.toy_cli",
            "train",
            file,
            *overrides,
            *([] if launcher else ["--ranks", str(ranks)]),
        ]
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed with the job)
        self.process = subprocess.Popen(
            [*start, *arguments],
            cwd=ROOT,
            env={**os.environ, "TEST_JOB": self._mark},
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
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
