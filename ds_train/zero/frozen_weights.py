"""Write a model's frozen parameters apart from DeepSpeed's files, so that a run stores them only once.

`checkpoint/zero/frozen.py` describes the files. No rank gathers anything, or copies more than a few
megabytes at a time.
"""

import copy
import math
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ds_train.checkpoint.links import LinkSource
from ds_train.checkpoint.zero.frozen import FROZEN_INDEX, FrozenIndex, frozen_file, is_worth_storing_once
from ds_train.distributed.ranks import Ranks
from ds_train.modeling.precision import DTYPES
from ds_train.tensors.checksums import Checksum
from ds_train.tensors.floats import PRECISIONS
from ds_train.tensors.formats.safetensors_file import write_safetensors
from ds_train.tensors.stored import CHUNK, StoredTensor
from ds_train.zero import internals


class FrozenWeights:
    """The frozen parameters that a job's checkpoints keep in `frozen/`, and the files that hold them.

    A model may write to a parameter that has no gradient, as to a moving average. Such a parameter goes back
    into DeepSpeed's files.

    Args:
        module: The model, with its first values.
        is_partitioned: Whether ZeRO-3 has split its parameters among the ranks.

    Attributes:
        parameters: The parameters, by name. It is empty if they are too few to be worth it.
        source: Where a checkpoint already has them, if any does.
    """

    def __init__(self, module: nn.Module, precision: str, ranks: Ranks, *, is_partitioned: bool) -> None:
        self._module = module
        self._precision = precision
        self._ranks = ranks
        self._writers = ranks.world if is_partitioned else 1
        self._trained_values = sum(
            _size(parameter) for parameter in module.parameters() if parameter.requires_grad
        )
        self.source: LinkSource | None = None
        self._source_parts = 0
        self._keep(
            {
                name: parameter
                for name, parameter in module.named_parameters()
                if not parameter.requires_grad and _size(parameter)
            }
        )
        self._first_fingerprints = {name: _fingerprint(part) for name, part in self._own_parts().items()}

    def _keep(self, parameters: dict[str, nn.Parameter]) -> None:
        """Store these parameters apart from now on, if they are enough."""
        frozen_values = sum(map(_size, parameters.values()))
        self.parameters = parameters if is_worth_storing_once(frozen_values, self._trained_values) else {}

    def _own_parts(self) -> dict[str, Tensor]:
        """Return what this rank writes of each parameter. Below stage 3, rank 0 writes them whole."""
        if self._ranks.rank >= self._writers:
            return {}
        return {name: internals.working_copy(parameter) for name, parameter in self.parameters.items()}

    def reuse(self, index: FrozenIndex, checkpoint: Path, listed: dict[str, Checksum]) -> None:
        """Link to the files of the checkpoint that the model was loaded from, if they hold the same values.

        Args:
            index: What that checkpoint records about them.
            listed: The checksums in its header.
        """
        is_unrounded = self._precision in ("fp32", index["precision"])
        if is_unrounded and index["shapes"].keys() == self.parameters.keys():
            self.link_to(checkpoint, index["parts"], listed)

    def link_to(self, checkpoint: Path, parts: int, listed: dict[str, Checksum]) -> None:
        """Make a checkpoint with so many files of these parameters the `source` of later ones.

        Args:
            listed: The files' checksums. Only rank 0, which makes the links, needs them.
        """
        names = map(frozen_file, range(parts if self._ranks.is_rank_zero else 0))
        self.source = LinkSource.of(checkpoint, {name: listed[name] for name in names})
        self._source_parts = parts

    def prepare_save(self) -> None:
        """Give up the parameters that have changed, and a `source` that no longer fits. All ranks call it."""
        if not self.parameters:
            return
        own_changes = [
            name
            for name, part in self._own_parts().items()
            if _fingerprint(part) != self._first_fingerprints[name]
        ]
        changed = {name for of_rank in self._ranks.gather(own_changes) for name in of_rank}
        self._keep({name: parameter for name, parameter in self.parameters.items() if name not in changed})
        # Rank 0 makes the links.
        can_link = self._ranks.on_rank_zero(lambda: self.source is not None and self.source.is_untouched())
        if changed or not can_link:
            self.source = None

    def write(self, folder: Path) -> dict[str, Checksum]:
        """Write this rank's file, if it has one, into the checkpoint in `folder`. It is not flushed."""
        parts = self._own_parts()
        if not parts:
            return {}
        name = frozen_file(self._ranks.rank)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        tensors = {key: _as_stored(part, self._ranks.heartbeat.beat) for key, part in parts.items()}
        return {name: write_safetensors(folder / name, tensors)}

    def leave_out(self, model: dict[str, Any]) -> dict[str, Any]:
        """Return the content of a model's file with a `FrozenIndex` in place of these parameters."""
        first_names = {parameter: name for name, parameter in self.parameters.items()}
        names = {
            key: first_names[parameter]
            for key, parameter in self._module.named_parameters(remove_duplicate=False)
            if parameter in first_names and key in model["module"]
        }
        index = FrozenIndex(
            parts=self._source_parts if self.source else self._writers,
            precision=self._precision,
            shapes={name: list(internals.full_shape(value)) for name, value in self.parameters.items()},
            names=names,
            order=list(model["module"]),
        )
        module = copy.copy(model["module"])
        for key in names:
            del module[key]
        return model | {"module": module, FROZEN_INDEX: index}


def _size(parameter: nn.Parameter) -> int:
    """Count a parameter's elements over all ranks."""
    return math.prod(internals.full_shape(parameter))


def _bits(tensor: Tensor) -> Tensor:
    """View a flat tensor of floats as integers, among which a NaN equals itself."""
    return tensor.view(torch.int16 if tensor.element_size() == 2 else torch.int32)


def _fingerprint(tensor: Tensor) -> list[int]:
    """Hash a tensor's values on its own device. Its version counter would miss a write through `.data`."""
    multipliers = _multipliers(tensor.device)
    chunks = _bits(tensor.reshape(-1)).split(CHUNK)
    return torch.stack([(chunk * multipliers[: len(chunk)]).sum() for chunk in chunks]).tolist()


@cache
def _multipliers(device: torch.device) -> Tensor:
    """Return a fixed, odd, random int64 for each position in a chunk."""
    drawn = torch.randint(1 << 62, (CHUNK,), generator=torch.Generator().manual_seed(0))
    return (2 * drawn + 1).to(device)


def _narrowest_precision(values: Tensor) -> str:
    """Name the smallest float type that holds every value of a flat tensor exactly."""
    for precision in ("bf16", "fp16"):
        if all(
            torch.equal(_bits(chunk), _bits(chunk.to(DTYPES[precision]).to(chunk.dtype)))
            for chunk in values.split(CHUNK)
        ):
            return precision
    return "fp32"


def _as_stored(tensor: Tensor, on_progress: Callable[[], None]) -> StoredTensor:
    """Present a tensor in its narrowest exact type, to be copied to the host a chunk at a time."""
    values = tensor.reshape(-1)
    precision = _narrowest_precision(values)
    on_progress()

    def stretches(start: int, stop: int) -> Iterator[np.ndarray]:
        on_progress()
        chunk = values[start:stop].to(DTYPES[precision]).cpu()
        yield _bits(chunk).numpy().view(PRECISIONS[precision])

    return StoredTensor(tuple(tensor.shape), PRECISIONS[precision], stretches)
