"""Turn a checkpoint into fp32 safetensors, with everything that `eval` and `predict` need."""

import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from data_tools.errors import UserError
from data_tools.files import new_folder
from ds_train.checkpoint import folder


def export(saved: folder.SavedModel, out: Path, overwrite: bool = False) -> None:
    if (out / folder.HEADER).is_file() and folder.SavedModel.open(out).header[
        "format"
    ] != folder.EXPORT_FORMAT:
        raise UserError(f"{out}: is a checkpoint; name a new folder for the export")
    with new_folder(out, folder.HEADER, overwrite) as scratch:
        arrays = {
            name: np.require(tensor.whole(), requirements="C") for name, tensor in saved.weights().items()
        }
        save_file(arrays, scratch / folder.WEIGHTS, metadata={"format": "pt"})
        folder.describe_model(scratch, saved.path, folder.EXPORT_FORMAT, step=saved.header["step"])
        shutil.copymode(scratch / folder.HEADER, scratch / folder.WEIGHTS)  # safetensors makes it private.
