"""Bring the ranks together in a process group, or say who did not come and what to check."""

import logging
import os
import socket
import sys
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import distributed
from torch.distributed import distributed_c10d

from data_tools.errors import UserError, first_line
from ds_train.distributed import launch, notes, signals

log = logging.getLogger(__name__)

# A collective cannot tell a slow evaluation from a hang. The watchdog can.
NO_TIMEOUT = timedelta(days=7)
_LEAST_CONNECTING_SECONDS = 20.0
_RANK_ZERO_HEAD_START = 15.0
_REMEDIES = {
    "nccl": (
        "run again with NCCL_DEBUG=INFO. Name the network that links the machines in NCCL_SOCKET_IFNAME and "
        "NCCL_IB_HCA, and open every port on it. To find the faulty path, try NCCL_IB_DISABLE=1, "
        "NCCL_P2P_DISABLE=1 and NCCL_SHM_DISABLE=1 in turn"
    ),
    "gloo": "name the network that links the machines in GLOO_SOCKET_IFNAME, and open every port on it",
}


def open_store() -> Any:
    """Connect to the key-value store at the master's address, which rank 0 serves unless torchrun does."""
    address = os.environ.get("MASTER_ADDR", "?")
    port = os.environ.get("MASTER_PORT", "?")
    try:
        store = distributed.TCPStore(
            address,
            int(port),
            is_master=launch.rank() == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
            timeout=timedelta(seconds=launch.MEETING_SECONDS),
            wait_for_workers=False,
            multi_tenant=True,
        )
    except (distributed.DistError, ValueError) as error:
        raise UserError(
            f"the ranks could not meet at {address}:{port}: {first_line(error)}\n"
            f"Remedy: {launch.NETWORK_REMEDY}"
        ) from None
    # torchrun's store outlives the ranks that it restarts.
    return distributed.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)


def connect(store: Any, rank: int, world: int, device: torch.device, seconds: float) -> None:
    """Wait for all ranks, create the process group, and see its first collective through.

    Args:
        seconds: How long the group may take to connect once all ranks have come.
    """
    meeting = distributed.PrefixStore("meeting", store)
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    backend = arrive(meeting, rank, world, gpu)
    # Later groups, such as DeepSpeed's copy of this one, would time out after ten minutes.
    vars(distributed_c10d).update(default_pg_timeout=NO_TIMEOUT, default_pg_nccl_timeout=NO_TIMEOUT)
    with _reporting_a_hang(meeting, rank, world, backend, max(seconds, _LEAST_CONNECTING_SECONDS)):
        distributed.init_process_group(
            backend,
            store=distributed.PrefixStore("collectives", store),
            rank=rank,
            world_size=world,
            timeout=NO_TIMEOUT,
            device_id=device if backend == "nccl" else None,
        )
        meeting.set(f"in-group/{rank}", "")
        probe = torch.ones(1, device=device)
        distributed.all_reduce(probe)
        probe.item()  # NCCL only queues its work.
        _check_in(meeting, "connected", rank, world, NO_TIMEOUT)


def arrive(store: Any, rank: int, world: int, gpu: str | None) -> str:
    """Wait for all ranks, and return the backend: "nccl" if each has a GPU to itself, or else "gloo".

    Args:
        gpu: The unique id of this rank's GPU, or None on a CPU.
    """
    if gpu and store.add(gpu, 1) > 1:
        store.set("shared", "")
    try:
        _check_in(store, "arrived", rank, world, timedelta(seconds=launch.MEETING_SECONDS))
    except distributed.DistStoreError:
        missing = [] if rank else _lacking(store, "arrived", world)
        who = f"{world - len(missing)} of {world}" if missing else "not all"
        named = f". Missing: rank {launch.numbers_text(missing)}" if missing else ""
        raise UserError(
            f"{who} ranks came in {launch.MEETING_SECONDS:g} s{named}\nRemedy: {launch.NETWORK_REMEDY}"
        ) from None
    if gpu is None:
        return "gloo"
    if not store.check(["shared"]):
        return "nccl"
    log.warning("there are more ranks than GPUs, so ranks share them, and talk over gloo, which is slow")
    return "gloo"


def _check_in(store: Any, stage: str, rank: int, world: int, timeout: timedelta) -> None:
    """Note that this rank has reached a stage, and wait until all have."""
    store.set(f"{stage}/{rank}", socket.gethostname())
    if store.add(stage, 1) == world:
        store.set(f"{stage}/all", "")
    store.wait([f"{stage}/all"], timeout)


def _lacking(store: Any, stage: str, world: int) -> list[int]:
    """List the ranks that have not reached a stage."""
    return [rank for rank in range(world) if not store.check([f"{stage}/{rank}"])]


def _reporting_a_hang(
    store: Any, rank: int, world: int, backend: str, seconds: float
) -> AbstractContextManager[None]:
    """Return a context that ends the job with a report if its block takes too long."""

    def give_up() -> None:
        report = f"error: all {world} ranks came, but {backend} did not connect them in {seconds:g} s."
        if rank == 0:
            with suppress(distributed.DistError):
                report += _who_is_behind(store.clone(), world)  # The main thread may be using `store`.
        notes.tell_report(signals.RANK_LOST, report)
        print(f"{report}\nRemedy: {_REMEDIES[backend]}", file=sys.stderr)
        signals.leave(signals.RANK_LOST)

    return signals.time_limit(seconds + (_RANK_ZERO_HEAD_START if rank else 0), give_up)


def _who_is_behind(store: Any, world: int) -> str:
    """Name the ranks that have come least far, and their hosts."""
    for stage, state in (("in-group", "Still connecting"), ("connected", "Still in the first all-reduce")):
        behind = _lacking(store, stage, world)
        if behind:
            hosts = sorted({store.get(f"arrived/{rank}").decode() for rank in behind})
            more = ", …" if len(hosts) > 8 else ""
            return f" {state}: rank {launch.numbers_text(behind)} on {', '.join(hosts[:8])}{more}"
    return ""
