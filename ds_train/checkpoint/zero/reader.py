"""Present a ZeRO checkpoint of any stage and world size as whole tensors."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.errors import UserError
from data_tools.util.torch_files import Checker, at_once
from ds_train.checkpoint.zero.files import SHARED_MODEL_FILE, ZeroFiles
from ds_train.checkpoint.zero.frozen import FROZEN_INDEX, FrozenIndex, open_frozen, with_frozen_weights
from ds_train.checkpoint.zero.partitioned import FlatGroups, SplitParameters, gather
from ds_train.checkpoint.zero.state import Group, ParameterState, steps_taken
from ds_train.checkpoint.zero.unpartitioned import WholeGroups
from ds_train.tensors.floats import PRECISIONS
from ds_train.tensors.stored import StoredTensor

log = logging.getLogger(__name__)


class ZeroCheckpoint:
    """A ZeRO checkpoint, with whole tensors that stay on disk until they are read.

    Args:
        folder: The folder with the ranks' files.
        checker: Decides when tensors are compared with their checksums.

    Attributes:
        weights: The model's state dict: fp32 masters, frozen and tied parameters, and buffers.
        working: The weights that the forward pass used. At stage 3, most parameters are empty placeholders.
        buffers: The names of the model's buffers.
        ties: The first name of a tied tensor, by each of its further names.
        model: The content of rank 0's model file, with DeepSpeed's facts and the program's client state.
        frozen_index: Describes the parameters that were read from `frozen/`, if any were.
        shard: Rank 0's part of the optimizer, as it was saved.
        world: The number of ranks that saved it.
    """

    def __init__(self, folder: Path, checker: Checker = at_once) -> None:
        self.folder = folder
        self.files = self._open_files(checker)
        with self._reporting("its files do not form a ZeRO checkpoint"):
            self.model: dict[str, Any] = self.files.open(self.files.model_files[0]).content
            self.frozen_index: FrozenIndex | None = self.model.get(FROZEN_INDEX)
            if self.frozen_index:
                self.model = with_frozen_weights(self.model, self._open_frozen(self.frozen_index))
            shards = [
                self.files.open(name).content["optimizer_state_dict"] for name in self.files.optimizer_files
            ]
            self.shard: dict[str, Any] = shards[0] if shards else self.model.get("optimizer") or {}
            self.world = self.files.world
            self.working = {
                name: value for name, value in self.model["module"].items() if isinstance(value, StoredTensor)
            }
            listed = {self.working.get(name) for name in self.model.get("buffer_names", ())}
            self.buffers = {name for name, tensor in self.working.items() if tensor in listed}
            self.ties = self._ties()
            self._layout = self._open_layout(shards)
            self.weights = self._assemble()

    def _open_files(self, checker: Checker) -> ZeroFiles:
        return ZeroFiles(self.folder, checker)

    def _open_frozen(self, index: FrozenIndex) -> dict[str, StoredTensor]:
        return open_frozen(index, self.folder)

    @contextmanager
    def _reporting(self, problem: str) -> Iterator[None]:
        """Turn the errors that unexpected content causes in this block into a UserError."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = error if isinstance(error, ValueError) else repr(error)
            raise UserError(f"{self.folder}: {problem}: {cause}") from None

    def _ties(self) -> dict[str, str]:
        """Map each further name of a tied tensor to its first."""
        is_partitioned = self.files.model_files != [SHARED_MODEL_FILE]
        groups = [*(self.model.get("param_shapes") or ()), self.model.get("frozen_param_shapes") or ()]
        stored = {name for group in groups for name in group}
        aliases: dict[StoredTensor, list[str]] = {}
        for name, tensor in self.working.items():
            aliases.setdefault(tensor, []).append(name)
        # DeepSpeed's own list misses a module that one parent holds twice. Below stage 3 it also takes views
        # and empty tensors for ties.
        ties = dict(self.model.get("shared_params") or {}) if is_partitioned else {}
        for names in aliases.values():
            owners = [name for name in names if name in stored] or names[:1]
            if len(owners) == 1:
                ties = {name: owners[0] for name in names if name != owners[0]} | ties
        return ties

    def _open_layout(self, shards: list[dict[str, Any]]) -> WholeGroups | FlatGroups | SplitParameters:
        """Open the master weights and optimizer state in the way that their stage stores them."""
        if shards:
            self._check_same_save(shards)
            if "fp32_flat_groups" in shards[0]:
                return SplitParameters(self.model["param_shapes"], shards)
            return FlatGroups(self.model["param_shapes"], shards, self.config)
        others = self.buffers | self.ties.keys()
        parameters = {
            name: tensor for name, tensor in self.working.items() if name not in others and tensor.size
        }
        whole = WholeGroups(self.model, parameters)
        if whole.unnamed and self.dtype != PRECISIONS["fp32"]:
            log.warning("%s: some parameters cannot be told apart, and keep their 16-bit values", self.folder)
        return whole

    def _check_same_save(self, shards: list[dict[str, Any]]) -> None:
        """Raise ValueError unless all shards are of one step.

        A program that saves over an old checkpoint and is killed leaves files of both.
        """
        steps = [
            steps_taken(shard.get("base_optimizer_state", shard.get("optimizer_state_dict")))
            for shard in shards
        ]
        names = self.files.optimizer_files
        for name, taken in zip(names, steps, strict=True):
            if taken != steps[0]:
                raise ValueError(f"{name} is at step {max(taken)}, but {names[0]} at step {max(steps[0])}")

    def _assemble(self) -> dict[str, StoredTensor]:
        """Build the state dict in the model's order, with masters in place of the working weights."""
        weights = dict(self.working)
        if self.stage == 3:
            weights = {
                name: tensor for name, tensor in weights.items() if tensor.size or name in self.buffers
            }
            weights |= self._frozen_fragments()
        weights |= self._layout.masters
        weights |= {alias: weights[name] for alias, name in self.ties.items() if name in weights}
        lost = [name for name in self.model["module"] if name not in weights]
        if lost:
            log.warning(
                "%s: left out, as it stores no plain tensor for them: %s", self.folder, ", ".join(lost)
            )
        return {name: weights[name] for name in (*self.working, *weights) if name in weights}

    def _frozen_fragments(self) -> dict[str, StoredTensor]:
        """Gather the frozen parameters, which stage 3 splits among the ranks' model files."""
        shapes = self.model.get("frozen_param_shapes")
        if not shapes:
            return {}
        ranks = [self.files.open(name).content["frozen_param_fragments"] for name in self.files.model_files]
        for name, fragment in ranks[0].items():
            if fragment.dtype != self.working.get(name, fragment).dtype and not fragment.is_float:
                raise ValueError(f"{name} is quantised, and its scales were not saved")
        return {name: gather([rank[name] for rank in ranks], 0, shape) for name, shape in shapes.items()}

    @property
    def stage(self) -> int:
        """The ZeRO stage at which the checkpoint was saved."""
        if not isinstance(self._layout, FlatGroups):
            return 3 if isinstance(self._layout, SplitParameters) else 0
        # This is an enum member, pickled by value or by name. BF16_Optimizer, which is stage 1, saves none.
        saved = self.shard.get("zero_stage")
        return 2 if getattr(saved, "args", [saved])[-1] in (2, "gradients") else 1

    @property
    def dtype(self) -> np.dtype:
        """The dtype that most parameters had in the forward pass."""
        dtypes = Counter(
            tensor.dtype
            for name, tensor in self.working.items()
            if tensor.is_float and name not in self.buffers
        )
        return dtypes.most_common(1)[0][0] if dtypes else PRECISIONS["fp32"]

    @property
    def config(self) -> dict[str, Any]:
        """DeepSpeed's configuration. It is empty if the program gave DeepSpeed only its path."""
        saved = self.model.get("ds_config")
        return saved if isinstance(saved, dict) else {}

    @cached_property
    def groups(self) -> list[Group]:
        """The optimizer's groups. A checkpoint whose optimizer cannot be read still has its `weights`."""
        with self._reporting("its optimizer state cannot be read"):
            return list(self._layout.groups())

    @property
    def optimizer(self) -> dict[str, ParameterState]:
        """The optimizer's state of each trained parameter, by name."""
        return {name: state for group in self.groups for name, state in group.parameters.items()}
