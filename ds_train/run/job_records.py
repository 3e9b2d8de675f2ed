"""Make and read run.json's record of each job: its packages, and the source of its task."""

import hashlib
import inspect
import platform
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

_PACKAGES = (
    "ds-train",
    "torch",
    "deepspeed",
    "transformers",
    "tokenizers",
    "numpy",
    "pillow",
    "simplejpeg",
    "av",
)


def describe_job(run_id: str, step: int, source: Mapping[str, str], device: str = "") -> dict[str, Any]:
    """Make the record of a job that starts now on this kind of `device`, after `step` steps."""
    # A cluster's image may lack one that the task never imports, such as the video decoder.
    packages = {
        name: found.version for name in _PACKAGES for found in list(metadata.distributions(name=name))[:1]
    }
    return {
        "run": run_id,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "step": step,
        "device": device,
        "packages": {"python": platform.python_version(), **packages},
        "source": dict(source),
    }


def earlier_jobs(header: Mapping[str, Any]) -> list[dict[str, Any]]:
    """List the jobs in run.json's content. The first release kept only its last job's packages."""
    if header and "jobs" not in header:
        return [{"run": header["id"], "packages": header.get("packages", {})}]
    return header.get("jobs", [])


def task_source(task: str, engine_type: type) -> dict[str, str]:
    """Hash the task's module, and the imported modules beside and below it that are no library's.

    Returns:
        A hash for each file, by its path from the task's folder.
    """
    module = sys.modules.get(task) or inspect.getmodule(engine_type)
    file = getattr(module, "__file__", None)
    if not file:
        return {}
    own = Path(file)
    home = own.parent
    core = Path(__file__).parents[1]
    libraries = [core, core.with_name("data_tools"), *map(Path, sysconfig.get_paths().values())]
    # A task that is installed as a package lies in a library's folder itself.
    others = tuple(f"{folder}/" for folder in libraries if folder not in home.parents)
    modules = filter(inspect.ismodule, list(sys.modules.values()))
    imported = {str(vars(loaded).get("__file__")) for loaded in modules}
    files = {Path(name) for name in imported if name.startswith(f"{home}/") and not name.startswith(others)}
    return {
        path.relative_to(home).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()[:12]
        for path in sorted({own, *files})
        if path.is_file()
    }


def job_of_step(jobs: Sequence[Mapping[str, Any]], step: int) -> Mapping[str, Any]:
    """Return the record of the job that trained `step`, or an empty one."""
    return next((job for job in reversed(jobs) if job.get("step", 0) < step), {})


def changed_files(jobs: Sequence[Mapping[str, Any]], source: Mapping[str, str], step: int) -> list[str]:
    """Name the task's files that differ from those of the job that trained `step`."""
    before = job_of_step(jobs, step).get("source", {})
    return [name for name, digest in source.items() if before.get(name, digest) != digest]
