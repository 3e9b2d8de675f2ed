"""Keep the buffers that forward passes change as a plain loop over the step's micro-batches would leave them.

- Norm layers' statistics are merged over ranks: see `running_statistics`.
- A spectral norm's vectors depend only on the weights, so a rank makes up for the other ranks' calls.
- Any other buffer may depend on every earlier micro-batch in any way, which only one rank can follow.

Recomputation, the first pass of a contrastive step, fillers and skipped steps leave no trace in any of them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ds_train.distributed.ranks import Ranks
from ds_train.modeling.spectral_norm import find_spectral_norms
from ds_train.zero.running_statistics import RunningStatistics

_USE_STATISTICS = "return its sums in Outcome.statistics, and update it in Engine.absorb"


class Slot(NamedTuple):
    """Where a buffer is kept. A forward pass may put another tensor there."""

    module: nn.Module
    key: str

    @property
    def is_saved(self) -> bool:
        return self.key not in self.module._non_persistent_buffers_set

    def get(self) -> Any:
        return self.module._buffers[self.key]

    def set(self, tensor: Tensor | None) -> None:
        self.module._buffers[self.key] = tensor


Snapshot = dict[Slot, Tensor | None]


class Buffers:
    """Tracks a model's buffers through one step at a time. `recomputes` is for activation checkpointing.

    Call `begin_step`, then `forward` and `backward` for each micro-batch, then `merge` or `undo_step`.
    """

    def __init__(self, model: nn.Module, ranks: Ranks, recomputes: bool) -> None:
        self._ranks = ranks
        self._recomputes = recomputes
        statistics = RunningStatistics(model, ranks)
        self._statistics = statistics if statistics.layers else None
        merged = {
            Slot(layer, key)
            for layer in statistics.layers
            for key in ("running_mean", "running_var", "num_batches_tracked")
        }
        self.names = {
            Slot(module, key): f"{prefix}.{key}".lstrip(".")
            for prefix, module in model.named_modules()
            for key in module._buffers
            if Slot(module, key) not in merged
        }
        self._spectral_norms = {norm: norm.settings.n_power_iterations for norm in find_spectral_norms(model)}
        self._vectors = [Slot(norm.module, key) for norm in self._spectral_norms for key in norm.vectors]
        self._spectral_calls = Counter[nn.Module]()
        if ranks.world > 1:
            for module in {norm.module for norm in self._spectral_norms}:
                module.register_forward_hook(self._count_spectral_call)
        # The buffers that a forward pass has been seen to change.
        self._changing = set(self._vectors)
        self._is_first_step = True
        # Why this run cannot be right, once this rank knows.
        self.problem: str | None = None

    def saved(self) -> dict[Tensor, Slot]:
        """Return the buffers that go into a checkpoint, besides the norm layers' statistics."""
        return {slot.get(): slot for slot in self.names if slot.is_saved}

    def begin_step(self) -> None:
        """Remember the buffers as they are, so that the step can be undone."""
        if self._statistics:
            self._statistics.begin_step()
        # Until a step has shown which buffers change, any of them may.
        self._step_start = _snapshot(self.names if self._is_first_step else self._changing)
        self.begin_pass()

    def begin_pass(self) -> None:
        """Start on the step's micro-batches from the first, with the buffers as they now are."""
        self._latest = self._step_start
        self._latest_position = -1

    @contextmanager
    def forward(self, position: int) -> Iterator[None]:
        """Surround a forward pass, which counts for nothing unless `keep` follows. It may be repeated.

        Args:
            position: The micro-batch's place among those of all ranks.
        """
        self._position = position
        self._rewind_to(self._latest)
        for norm, iterations in self._spectral_norms.items():
            calls = position - self._latest_position if self._ranks.world > 1 else 1
            norm.settings.n_power_iterations = iterations * calls
        self._spectral_calls.clear()
        before = {slot: _with_version(slot.get()) for slot in self.names if slot not in self._changing}
        yield
        self.note_changed(slot for slot in before if self._has_changed(slot, *before[slot]))
        self._check_spectral_calls()

    def keep(self, is_counted: bool, is_first_pass: bool = False) -> None:
        """Accept the last forward pass. One that is not counted, such as a filler's, changes nothing."""
        if self._statistics and not is_first_pass:
            self._statistics.record(is_counted)
        self._before_forward = self._latest
        if is_counted:
            self._latest = self._latest | _snapshot(self._changing)
            self._latest_position = self._position

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Surround a backward pass, so that recomputed blocks see the buffers that they saw at first."""
        live = {slot: slot.get() for slot in self._changing if self._recomputes}
        for slot in live:
            slot.set(_clone(self._before_forward.get(slot, live[slot])))
        try:
            yield
        finally:
            for slot, tensor in live.items():
                slot.set(tensor)

    def merge(self) -> list[Tensor]:
        """Give every rank the buffers that the whole step leaves. Returns values that must be finite."""
        self._is_first_step = False
        self._restore(self._latest)
        if self._vectors and self._ranks.world > 1:
            self._share_last_vectors()
        return [self._statistics.merge()] if self._statistics else []

    def undo_step(self) -> None:
        """Put the buffers back as `begin_step` found them."""
        self._rewind_to(self._step_start)

    def note_changed(self, slots: Iterable[Slot]) -> None:
        """Track these buffers from now on, and set `problem` if this run cannot follow their changes."""
        for slot in [slot for slot in slots if slot not in self._changing]:
            self._changing.add(slot)
            if self._ranks.world > 1:
                self.problem = self.problem or (
                    f"the model's forward pass changes the buffer {self.names[slot]}, so each rank would "
                    f"keep its own. Train on one rank (--ranks=1), or {_USE_STATISTICS}."
                )
            elif slot not in self._step_start and self._recomputes:
                self.problem = (
                    f"the model's forward pass has begun to change the buffer {self.names[slot]}, and "
                    f"would do so twice. Set train.checkpoint_activations=false, or {_USE_STATISTICS}."
                )

    def _has_changed(self, slot: Slot, old: Tensor | None, version: int) -> bool:
        """Return whether a buffer differs from the tensor `old`, which it held at that version counter."""
        new = slot.get()
        if new is not old:
            # Replacing a buffer that is not saved is how models grow a cache, such as of rotary angles.
            return slot.is_saved and not _are_equal(old, new)
        if new is not None and new._version != version:
            return True
        # `functional.batch_norm` leaves the version alone. Comparing values waits for the device.
        return self._is_first_step and slot.is_saved and not _are_equal(self._step_start[slot], new)

    def _rewind_to(self, snapshot: Snapshot) -> None:
        if self._statistics:
            self._statistics.rewind()
        self._restore(snapshot)

    def _restore(self, snapshot: Snapshot) -> None:
        """Copy a snapshot back into the buffers that change, in place where that is possible."""
        for slot in self._changing.intersection(snapshot):
            saved = snapshot[slot]
            live = slot.get()
            if saved is None or live is None or live.requires_grad or live.shape != saved.shape:
                slot.set(_clone(saved))
            else:
                live.copy_(saved)

    def _count_spectral_call(self, module: nn.Module, *_: Any) -> None:
        self._spectral_calls[module] += 1

    def _check_spectral_calls(self) -> None:
        """Set `problem` unless each spectral norm ran once, which other ranks count on."""
        for slot in self._vectors:
            calls = self._spectral_calls[slot.module]
            if self._ranks.world > 1 and slot.module.training and calls != 1:
                self.problem = (
                    f"the spectral norm with the buffer {self.names[slot]} ran {calls} times in a "
                    "micro-batch, and ranks can follow each other's only if it runs once. Train on one rank "
                    "(--ranks=1), or pass all of its inputs in one call."
                )

    def _share_last_vectors(self) -> None:
        """Copy the vectors from the rank that ran the step's last counted micro-batch."""
        ranks = self._ranks
        positions = ranks.concatenate(ranks.tensor([self._latest_position]))
        vectors = [slot.get() for slot in self._vectors]
        last = ranks.sum(torch.cat(vectors).float() * (positions.argmax() == ranks.rank))
        for vector, values in zip(vectors, last.split([len(vector) for vector in vectors]), strict=True):
            vector.copy_(values)


def _with_version(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    return tensor, 0 if tensor is None else tensor._version


def _clone(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().clone()


def _snapshot(slots: Iterable[Slot]) -> Snapshot:
    return {slot: _clone(slot.get()) for slot in slots}


def _are_equal(old: Tensor | None, new: Tensor | None) -> bool:
    """Whether `new` has the values of `old`, though perhaps in another type."""
    if old is None or new is None:
        return old is new
    new = new.to_dense()
    old = old.to_dense().to(new)
    return old.shape == new.shape and bool(((old == new) | (old.isnan() & new.isnan())).all())
