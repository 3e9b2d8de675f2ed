"""The product as users get it, away from the checkout."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import venv

import grimp
import pytest

from data_tools.shards.record import Record
from tests.support.helpers import ROOT, SMALL, command, dataset_of


@pytest.mark.parametrize(
    "module", ["ds_train.commands.main", "ds_train.commands.ds_ckpt", "data_tools.cli.main"]
)
def test_help_imports_nothing_heavy(module):
    script = f"import atexit, sys, {module}; atexit.register(lambda: print(*sys.modules)); {module}.main()"
    words = set(command("python", "-c", script, "--help").stdout.split())
    assert "Usage:" in " ".join(words) and not words & {
        "torch",
        "deepspeed",
        "transformers",
        "scipy",
        "fsspec",
    }


def imported_by(program, *arguments):
    timing = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    lines = command(program, *arguments, env=timing).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_a_command_imports_only_what_it_uses(tmp_path):
    dataset_of(tmp_path / "data", [Record({"id": "a"}, [])])
    for program in ("ds-shard", "ds-ckpt"):
        assert imported_by(program, "--help") & {"typer", "numpy", "rich.console"} == {"typer"}
    slow = {"numpy", "rich.console", "yaml", "pyarrow", "av", "data_tools.sources"}
    assert imported_by("ds-shard", "info", tmp_path / "data") & slow == {"numpy"}


def test_the_list_for_data_has_every_library_that_its_commands_import():
    graph = grimp.build_graph("data_tools", "ds_train", include_external_packages=True, cache_dir=None)
    graph.remove_module("ds_train.commands.import_weights")  # `ds-ckpt import` builds a model.
    used = {
        name
        for start in ("data_tools.cli.main", "ds_train.commands.ds_ckpt")
        for name in graph.find_upstream_modules(start)
        if name.partition(".")[0] not in {"data_tools", "ds_train", *sys.stdlib_module_names}
    }
    listed = set(re.findall(r"^[\w-]+", (ROOT / "requirements-data.txt").read_text(), re.MULTILINE))
    others = {"PIL": "pillow", "yaml": "pyyaml", "pydantic_core": "pydantic", "zlib_ng": "zlib-ng"}
    assert len(used) > 15 and {others.get(name, name) for name in used} <= listed
    assert not listed & {"torch", "deepspeed", "transformers"}


@pytest.mark.full
def test_the_install_for_data_works_without_torch(tmp_path):
    def run(program, *arguments, **options):
        return command(tmp_path / ".venv" / "bin" / program, *arguments, cwd=tmp_path, env=alone, **options)

    alone = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path], check=True)
    subprocess.run([tmp_path / "launch/setup.sh", "data"], env=alone | {"PRECOMPILE": "no"}, check=True)
    assert not re.search(r"^(torch|deepspeed) ", run("pip", "list").stdout, re.MULTILINE)
    run("ds-shard", "generate", "polygon", "tiles", "--train=2", "--val=1")
    run("ds-shard", "verify", "tiles/train", "--decode")
    checkpoint = next((ROOT / "tests/released/files").rglob("*_model_states.pt")).parent
    run("ds-ckpt", "export", checkpoint, "weights.pt")
    keys = ("data.train=tiles/train", "data.val=tiles/val", "train.global_batch=2", "train.micro_batch=2")
    refused = run("ds-train", "train", "polygon/tiny", *keys, check=False)
    assert "pip install torch" in refused.stderr and "Traceback" not in refused.stderr


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Of the last commit. The wheel is built from the sdist."""
    folder = tmp_path_factory.mktemp("built")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    command("python", "-m", "build", "--no-isolation", "--outdir", folder, folder / "clone")
    return {
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+file://{ROOT}",
    }


@pytest.mark.full
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installed_copy_runs_the_demo(sources, kind, tmp_path):
    def run(*arguments):
        return command(tmp_path / "env" / "bin" / arguments[0], *arguments[1:], cwd=tmp_path).stdout

    venv.create(tmp_path / "env", symlinks=True)
    # It borrows the dependencies. A folder that is listed this way brings no editable install with it.
    packages = tmp_path / "env" / "lib" / f"python3.{sys.version_info.minor}" / "site-packages"
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(
        "python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        sources[kind],
    )
    assert run("python", "-c", "import ds_configs; print(ds_configs.__file__)").startswith(str(packages))

    assert "== Done" in run("ds-train", "demo", "video-text", *SMALL, "train.steps=4")
    assert json.loads((tmp_path / "runs/demo/video-text/results.json").read_text())["val"]["loss"] > 0
