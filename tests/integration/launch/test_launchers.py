"""One run under each launcher. Nodes are separate launcher processes, which meet on the loopback address."""

import json
import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from data_tools.errors import UserError
from ds_train.distributed import launch
from ds_train.distributed.launch import free_port
from ds_train.distributed.meeting import arrive
from ds_train.distributed.nodes import Nodes, adopt_slurm_task, first_host
from tests.support.helpers import ROOT, need_ranks, wait_until
from tests.support.jobs import Started, recipe_file
from tests.support.many_runs import assert_same_run, train
from tests.support.services import ssh_server
from tests.support.toy_config import toy_recipe


def own_gpu(node):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    return {"CUDA_VISIBLE_DEVICES": visible[node]} if torch.cuda.device_count() else {}


def node(rank, count, port, *arguments, **variables):
    script = ROOT / "launch" / "no-ssh.sh"
    return Started(script, count, rank, f"127.0.0.1:{port}", *arguments, **own_gpu(rank), **variables)


def test_two_nodes_lose_one_and_the_other_finishes(clips, reference, tmp_path):
    need_ranks(2)
    run, port = tmp_path / "run", free_port()
    arguments = ["train", recipe_file(toy_recipe(clips, run)), "checkpoint.every=5"]
    # A build that was killed leaves these, and DeepSpeed would wait for it for ever.
    for name in ("deepspeed_shm_comm", "cpu_adam", "fused_adam"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "lock").touch()
    both = [*arguments, "deepspeed=zero3-offload", "mishaps=hang 13 0"]
    with (
        node(0, 2, port, *both, TORCH_EXTENSIONS_DIR=str(tmp_path)) as first,
        node(1, 2, port, *both, TORCH_EXTENSIONS_DIR=str(tmp_path)) as second,
    ):
        first.reach("ZeRO-3 on 2 ×")
        wait_until((run / "checkpoints" / "step-00000010").exists)
        first.process.kill()
        assert second.wait() == 70 and "rank 0 on" in second.output and first.wait() == -signal.SIGKILL
    with node(0, 1, port, *arguments) as survivor:
        assert survivor.wait() == 0 and "step-00000010" in survivor.output
    assert_same_run(run, reference)


@pytest.mark.full
def test_a_signal_to_one_node_saves_on_both(clips, reference, tmp_path):
    need_ranks(2)
    port = free_port()
    arguments = ["train", recipe_file(toy_recipe(clips, tmp_path / "run", step_seconds=0.5))]
    with node(0, 2, port, *arguments) as first, node(1, 2, port, *arguments) as second:
        first.reach("step 1/20")
        second.process.send_signal(signal.SIGUSR1)
        assert (first.wait(), second.wait()) == (75, 75)


@pytest.mark.full
def test_torchrun_restarts_a_lost_rank(clips, reference, tmp_path):
    need_ranks(2)
    run = tmp_path / "run"
    options = ["--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}"]
    recipe = toy_recipe(clips, run, step_seconds=0.3, checkpoint={"every": 5})
    with Started("torchrun", *options, "-m", "ds_train", "train", recipe_file(recipe)) as job:
        wait_until((run / "checkpoints" / "latest").exists)
        job.rank(1).kill()
        assert job.wait() == 0 and "resuming from" in job.output
    assert_same_run(run, reference)


@pytest.mark.full
def test_a_hostfile_starts_uneven_hosts_with_their_settings_and_stops_them(clips, reference, tmp_path):
    if torch.cuda.device_count():
        pytest.skip("both hosts are this machine, and would take the same GPU")
    run, hostfile = tmp_path / "a run's $HOME %n", tmp_path / "hosts"
    hostfile.write_text("\ufeff# Two hosts\r\n127.0.0.1 slots=1\r\n\r\n127.0.0.2\tSlots = 2  # spare\r\n")
    (tmp_path / "more").write_text("# For every host\r\nexport FROM_FILE='a b'\r\n")
    file = recipe_file(toy_recipe(clips, tmp_path / "unused", step_seconds=0.5))
    secret = f"{uuid.uuid4().hex} '$(false)\"\n"
    settings = dict.fromkeys(["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "DS_ANYTHING"], secret)
    with (
        ssh_server(tmp_path) as options,
        Started(
            *[ROOT / "launch" / "hostfile.sh", hostfile, "train", file, f"run.dir={run}"],
            PDSH_SSH_ARGS_APPEND=options,
            MASTER_PORT=str(free_port()),
            DS_ENV_FILE=str(tmp_path / "more"),
            **settings,
        ) as job,
    ):
        job.reach("step 1/20")
        watched = json.loads((run / ".watch" / "1" / "rank-2.json").read_text())
        rank = psutil.Process(watched["process"]["pid"])
        assert rank.environ().items() >= {**settings, "FROM_FILE": "a b", "LOCAL_RANK": "1"}.items()
        commands = [one.cmdline() for one in (rank, *rank.parents(), *job.processes())]
        assert secret[:32] not in str(commands)
        os.killpg(job.process.pid, signal.SIGINT)
        assert job.wait() == 75 and "on 3 × cpu" in job.output and secret[:32] not in job.output
    assert not any(
        secret[:32].encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )
    train(1, [toy_recipe(clips, run)])
    assert_same_run(run, reference)


@pytest.mark.parametrize(
    ("content", "variables", "message"),
    [
        (None, {}, "no such hostfile"),
        ("# none\n", {}, "lists no host"),
        ("a slots=1\nb;reboot slots=1\n", {}, "line 2 must be: HOST slots=GPUS"),
        ("a slots=1\n", {"CUDA_VISIBLE_DEVICES": "2,3"}, "ignores the GPUs that this job was given"),
    ],
)
def test_a_bad_hostfile_starts_nothing(tmp_path, content, variables, message):
    if content:
        (tmp_path / "hosts").write_text(content)
    script, nothing = ROOT / "launch" / "hostfile.sh", {"CUDA_VISIBLE_DEVICES": "", "SLURM_JOB_ID": ""}
    with Started(script, tmp_path / "hosts", "doctor", **nothing | variables) as job:
        assert job.wait() == 1 and message in job.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((2, None, "a"), "need --nodes, --node-rank and --master"),
        ((2, 2, "a"), "numbered from 0 to 1"),
        ((2, 0, "a:b"), "HOST or HOST:PORT"),
        ((2, 0, "a:70000"), "HOST or HOST:PORT"),
    ],
)
def test_a_wrong_place_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        Nodes.from_options(*options)


def test_addresses_and_host_lists_are_read():
    assert Nodes.from_options(4, 3, "gpu-1.lab") == Nodes(4, 3, "gpu-1.lab", 29500)
    assert Nodes.from_options(2, 0, "[::1]:7") == Nodes(2, 0, "::1", 7)
    lists = ["a", "a,b", "gpu[07-09,12],spare", "r[1-2]n[03,05]"]
    assert list(map(first_host, lists)) == ["a", "a", "gpu07", "r1n03"]


def test_sruns_tasks_are_nodes_or_ranks(monkeypatch):
    step = {
        "JOB_ID": 9,
        "STEP_ID": 0,
        "STEP_NODELIST": "n[3-4]",
        "STEP_NUM_NODES": 2,
        "NODEID": 1,
        "PROCID": 5,
    }
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": str(value) for name, value in step.items()})
    os.environ.update(SLURM_LOCALID="1", SLURM_STEP_NUM_TASKS="2")
    adopt_slurm_task()
    assert not launch.is_rank() and Nodes.from_slurm() == Nodes(2, 1, "n3", 15153)

    os.environ.update(SLURM_STEP_NUM_TASKS="8", SLURM_PTY_PORT="1")
    adopt_slurm_task()
    assert not launch.is_rank() and Nodes.from_slurm() == Nodes()

    del os.environ["SLURM_PTY_PORT"]
    adopt_slurm_task()
    assert (launch.rank(), launch.local_world(), os.environ["MASTER_ADDR"]) == (5, 4, "n3")
    assert [launch.own_gpu(visible) for visible in (4, 1)] == [1, 0]

    del os.environ["RANK"]
    os.environ.update(SLURM_STEP_TASKS_PER_NODE="5,3")
    adopt_slurm_task()
    assert launch.local_world() == 3


def test_more_ranks_than_gpus_take_them_in_turn_and_tell_deepspeed(monkeypatch):
    monkeypatch.setattr(os, "environ", {"RANK": "3", "LOCAL_RANK": "3", "WORLD_SIZE": "4"})
    assert launch.own_gpu(2) == 1 and os.environ["LOCAL_RANK"] == "1"


@pytest.mark.parametrize(("gpus", "backend"), [("abc", "nccl"), ("aba", "gloo")])
def test_all_ranks_use_gloo_if_any_two_share_a_gpu(gpus, backend, caplog):
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda rank: arrive(store, rank, 3, gpus[rank]), range(3))) == [backend] * 3
    assert ("more ranks than GPUs" in caplog.text) == (backend == "gloo")
