"""Check a checkpoint's files before a job starts from it. Over all ranks, each byte is read once."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from ds_train.checkpoint.saved import SavedModel
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.shared_folder import wait_until_visible
from ds_train.tensors import checksums
from ds_train.tensors.checksums import Checksum
from ds_train.util.byte_progress import byte_progress

_RANK_IN_NAME = re.compile(r"(?:zero_pp_rank_|^frozen/part-)(\d+)")


def open_on_rank_zero(open_saved: Callable[[], SavedModel], ranks: Ranks) -> SavedModel:
    """Open a checkpoint for all ranks. Only rank 0 gets its list of files, which grows with the ranks."""
    opened = []

    def without_files() -> SavedModel:
        saved = open_saved()
        opened.append(saved)
        return replace(saved, header={**saved.header, "files": {}})

    shared = ranks.on_rank_zero(without_files)
    return opened[0] if opened else shared


def first_problem(saved: SavedModel, ranks: Ranks) -> str | None:
    """Compare the files of a checkpoint from `open_on_rank_zero` with their checksums, and name a bad one."""
    shares = _deal(saved.header.get("files", {}), ranks.world) if ranks.is_rank_zero else []
    own = ranks.hand_out("files to check", shares)
    wait_until_visible(saved.path)  # Rank 0 may just have fetched it, and a missing file counts as damage.
    problems = []
    with byte_progress(f"checking {saved.path}", sum(checksum["bytes"] for checksum in own.values())):
        for name, checksum in own.items():
            problems.append(checksums.problem(saved.path / name, checksum))
            ranks.heartbeat.beat()
    own_first = min(filter(None, problems), default=None)
    return min(filter(None, ranks.gather(own_first)), default=None)


def _deal(files: Mapping[str, Checksum], world: int) -> list[dict[str, Checksum]]:
    """Give each rank the files that it wrote, which it is about to load, and deal out the rest by size."""
    shares: list[dict[str, Checksum]] = [{} for _ in range(world)]
    others = []
    for name, checksum in files.items():
        written_by = _RANK_IN_NAME.search(name)
        if written_by:
            shares[int(written_by[1]) % world][name] = checksum
        else:
            others.append(name)
    for place, name in enumerate(sorted(others, key=lambda name: -files[name]["bytes"])):
        shares[place % world][name] = files[name]
    return shares
