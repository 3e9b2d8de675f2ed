"""The product as users get it, away from the checkout."""

import json
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.helpers import ROOT, SMALL, command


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
