import json
import re
import signal
import time

import psutil
import pytest

from tests.support.helpers import ROOT, wait_until
from tests.support.jobs import Started, recipe_file
from tests.support.many_runs import assert_same_run
from tests.support.services import slurm_cluster
from tests.support.toy_config import toy_recipe

SCRIPT = ROOT / "launch" / "slurm.sh"


def script_with_stand_ins(folder, srun):
    for name, text in {"srun": srun, "scontrol": 'echo "scontrol $*"'}.items():
        (folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o755)
    return Started("env", "-C", folder, SCRIPT, "recipe", SLURM_JOB_ID="7", PATH=f"{folder}:/usr/bin:/bin")


@pytest.mark.parametrize(
    ("signals", "status", "requeues"),
    [
        ([signal.SIGUSR1], 75, True),
        ([signal.SIGUSR1], 0, False),
        ([signal.SIGUSR1], 1, False),
        ([signal.SIGUSR1], 70, False),
        ([signal.SIGUSR1, signal.SIGTERM], 75, False),
        ([], 75, False),
        ([], 69, True),
        ([], 137, True),
        ([signal.SIGUSR1, signal.SIGTERM], 143, False),
    ],
)
def test_only_a_save_after_the_warning_or_a_lost_node_requeues(tmp_path, signals, status, requeues):
    waiting = f"until [ -e {tmp_path}/end ]; do sleep 0.02; done"
    with script_with_stand_ins(
        tmp_path, f"trap 'echo warned' USR1; echo ready; {waiting}; exit {status}"
    ) as job:
        job.reach("ready")
        for number in signals:
            job.process.send_signal(number)
            job.reach("warned")
        (tmp_path / "end").touch()
        assert job.wait() == (0 if requeues else status)
        assert ("scontrol requeue 7" in job.output) == requeues


def test_a_job_that_keeps_losing_a_node_ends(tmp_path):
    statuses = []
    for _ in range(4):
        with script_with_stand_ins(tmp_path, "exit $DS_TRAIN_NODE_LOST_STATUS") as job:
            statuses.append(job.wait())
    assert statuses == [0, 0, 0, 70] and not list(tmp_path.glob(".ds-train-*"))


@pytest.fixture(scope="module")
def slurm():
    """Runs one of Slurm's commands, on CPU ranks."""
    with slurm_cluster() as variables:

        def run(*arguments):
            with Started(*arguments, CUDA_VISIBLE_DEVICES="", **variables) as command:
                assert command.wait() == 0
                return command.output

        yield run


def submit(slurm, recipe, *options, meanwhile=lambda: None):
    """Returns the job's final state, how often it was restarted, and its output."""
    log = recipe.run.dir.with_name("slurm.out")
    job = slurm("sbatch", "--parsable", f"--output={log}", *options, SCRIPT, recipe_file(recipe)).strip()
    facts = {}

    def has_ended():
        time.sleep(2)
        facts.update(re.findall(r"(\w+)=(\S+)", slurm("scontrol", "show", "job", job)))
        return facts["JobState"] not in ("PENDING", "RUNNING", "COMPLETING")

    try:
        meanwhile()
        wait_until(has_ended, 900)
    finally:
        slurm("scancel", "--quiet", job)
    return facts["JobState"], int(facts["Restarts"]), log.read_text()


@pytest.mark.full
def test_a_job_saves_before_its_time_limit_requeues_and_finishes(slurm, clips, reference, tmp_path):
    # Slurm looks at the clock every 30 s, and may warn a minute early.
    recipe = toy_recipe(clips, tmp_path / "run", step_seconds=6)
    state, restarts, output = submit(slurm, recipe, "--time=3", "--signal=B:USR1@90")
    assert (state, restarts > 0) == ("COMPLETED", True), output
    assert "stopped by a signal" in output and "resuming from" in output
    assert_same_run(recipe.run.dir, reference)


@pytest.mark.full
def test_a_job_has_its_nodes_cores_and_requeues_when_it_loses_the_node(slurm, clips, reference, tmp_path):
    recipe = toy_recipe(clips, tmp_path / "run", step_seconds=0.3, checkpoint={"every": 5})

    def kill_the_supervisor():
        wait_until((recipe.run.dir / "checkpoints" / "latest").exists, 600)
        rank = psutil.Process(json.loads((recipe.run.dir / ".lock" / "1").read_text())["process"]["pid"])
        assert rank.environ()["SLURM_CPUS_ON_NODE"] == "2"
        rank.parent().kill()

    state, restarts, output = submit(slurm, recipe, meanwhile=kill_the_supervisor)
    assert (state, restarts) == ("COMPLETED", 1) and "a node was lost" in output, output
    assert_same_run(recipe.run.dir, reference)


@pytest.mark.full
def test_a_failed_job_is_not_requeued(slurm, clips, tmp_path):
    state, restarts, output = submit(slurm, toy_recipe(clips, tmp_path / "run", mishaps="crash 3 0"))
    assert (state, restarts) == ("FAILED", 0) and "a bug on one rank" in output


@pytest.mark.full
def test_sruns_tasks_are_the_ranks(slurm, clips, reference, tmp_path):
    file = recipe_file(toy_recipe(clips, tmp_path / "run"))
    assert "2 ranks on 1 hosts" in slurm("srun", "--ntasks=2", "ds-train", "doctor", file)
    assert "on 2 × cpu" in slurm("srun", "--ntasks=2", "ds-train", "train", file)
    assert_same_run(tmp_path / "run", reference)
