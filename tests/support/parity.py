"""The original models' outputs, read in place."""

import json
import runpy

import numpy as np
import torch


class Case:
    def __init__(self, folder):
        self.folder = folder
        self.spec = json.loads((folder / "case.json").read_text())
        self.arrays = np.load(folder / "arrays.npz")
        self._tensors = runpy.run_path(str(folder.parent / "fill.py"))["tensors"]
        self.expected = self.spec.get("expected") or {
            name: entry for name, entry in self.spec["arrays"].items() if entry["role"] != "input"
        }
        self.unchecked = set(self.expected)

    def weights(self):
        return self._tensors(self.folder / "weights.json")

    def inputs(self):
        tensors = self._tensors(self.folder / "inputs.json")
        return {name: tensors[entry["tensor"]] for name, entry in self.spec["inputs"].items()}

    def given(self, name):
        return torch.from_numpy(self.arrays[name])

    def check(self, name, result):
        """A case states its tolerances and slices either once, with steps, or per array, as text."""
        entry, usual = self.expected[name], self.spec["tolerance"]
        tolerance = {"atol": 0, "rtol": 0} | (usual if isinstance(usual, dict) else {}) | entry
        assert list(result.shape) == entry.get("full_shape", entry["shape"]), name
        written = [int(part.strip(" :") or 1) for part in entry.get("slice", "").strip("[]").split(",")]
        result = result[
            tuple(slice(None, None, step) for step in entry.get("step", written)[: result.ndim])
        ].numpy()
        np.testing.assert_allclose(
            result, self.arrays[name], tolerance["rtol"], tolerance["atol"], err_msg=name
        )
        self.unchecked.discard(name)


def capture(modules):
    """Returns a dictionary that each forward pass fills with these modules' outputs."""
    outputs = {}
    for name, module in modules.items():
        module.register_forward_hook(lambda _, __, output, name=name: outputs.update({name: output}))
    return outputs
