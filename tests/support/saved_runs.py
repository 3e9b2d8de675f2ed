"""Runs to work on without training: copies of a released one, which can be given further checkpoints."""

import shutil
from pathlib import Path

from ds_train.checkpoint import header
from ds_train.checkpoint.saved import checkpoint_name
from ds_train.checkpoint.store import Store
from ds_train.tensors import checksums

RELEASED = Path(__file__).parents[1] / "released" / "files"
_CHECKPOINT = RELEASED / "stage3" / "checkpoints" / checkpoint_name(4)


def copy_run(folder):
    """Its only checkpoint is of step 4."""
    return shutil.copytree(RELEASED / "stage3", folder)


def checkpoint_of(run, step):
    return run / "checkpoints" / checkpoint_name(step)


def save(run, step, **state):
    """Publish a checkpoint and prune all others, as a job with checkpoint.keep=1 does."""
    store = Store(run)
    partial = store.new_scratch() / checkpoint_name(step)
    partial.mkdir(parents=True)
    copies = [shutil.copyfile(path, partial / path.name) for path in _CHECKPOINT.glob("*.pt")]
    facts = header.read_header(_CHECKPOINT) | {"step": step}
    facts["state"] |= {"step": step, "best": {}, **state}
    store.publish(partial, {path.name: checksums.checksum_of(path) for path in copies}, facts)
    store.point_to(facts["state"])
    store.prune(facts["state"], 1)
    store.clear_scratch()


def contents(folder):
    """The bytes of every file below a folder."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def add_files(folder, *names):
    """Write files as a user would, and return their contents."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")
    return {name: f"my {name}".encode() for name in names}


def copy_models(folder):
    """Fill a folder with a run, its export, and a file that `ds-ckpt import` takes."""
    copy_run(folder / "run")
    shutil.copytree(RELEASED / "export", folder / "export")
    shutil.copyfile(RELEASED / "tokenizer" / "model.safetensors", folder / "published.safetensors")
    return folder
