import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from data_tools.generators import (
    buildings,
    captioned_shapes,
    conversations,
    labelled_shapes,
    moving_shapes,
    presses,
    referred_shapes,
)
from data_tools.packing.writer import PackOptions, write_dataset
from tests.support.helpers import GENERATED, ROOT, SHARED
from tests.support.servers import s3_server

# Tests reach no tracking service and no cloud metadata server.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", AWS_EC2_METADATA_DISABLED="true")

os.environ["no_proxy"] = ",".join(
    filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"])
)

# A test may be kept waiting by others, so time is no sign of anything.
settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run long matrices and learning runs")


def worker_group(item):
    """Name the tests that share fixtures, and so a process: a file, or an integration subfolder."""
    path = item.path.parent if item.path.parent.parent.name == "integration" else item.path
    return path.relative_to(ROOT).as_posix()


@pytest.hookimpl(tryfirst=True)  # Before pytest-xdist reads the groups.
def pytest_collection_modifyitems(config, items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(worker_group(item)))
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Remote indexes are copied here, not into the user's home. Downloaded models stay where they are."""
    os.environ.setdefault(
        "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface").expanduser())
    )
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip(f"real data and reference outputs are not at {SHARED}")
    return SHARED


@pytest.fixture(scope="session")
def s3():
    """The URL of a bucket on a real S3 server."""
    with s3_server() as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield "s3://data"


def generated(generator, folder, counts=(200, 22)):
    """A folder with small `train` and `val` datasets."""
    for split, count in zip(("train", "val"), counts, strict=True):
        write_dataset(generator.source(split, count, 0), folder / split, PackOptions(shard_records=64))
    return folder


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    return generated(moving_shapes, tmp_path_factory.mktemp("clips"))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return generated(conversations, tmp_path_factory.mktemp("chats"))


@pytest.fixture(scope="session")
def captioned(tmp_path_factory):
    return generated(captioned_shapes, tmp_path_factory.mktemp("captioned"))


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return generated(labelled_shapes, tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def touches(tmp_path_factory):
    return generated(presses, tmp_path_factory.mktemp("touches"), (60, 9))


@pytest.fixture(scope="session")
def referred(tmp_path_factory):
    return generated(referred_shapes, tmp_path_factory.mktemp("referred"), (12, 3))


@pytest.fixture(scope="session")
def tiles(tmp_path_factory):
    return generated(buildings, tmp_path_factory.mktemp("tiles"), (60, 10))


@pytest.fixture(scope="session")
def data_of(request):
    """Gives the keys that name a task's generated data."""

    def keys(task):
        folder = request.getfixturevalue(GENERATED[task])
        return [f"data.{split}={folder / split}" for split in ("train", "val")]

    return keys
