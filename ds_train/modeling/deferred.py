"""Run a model's own construction code without giving its large tensors any memory.

Inside `with DeferredTensors()`, small tensors are computed as usual, so `item()`, masks and tables work. A
large tensor is only a placeholder: pages that nobody touches, and a record of the operations that made it.
`value` replays that record, so a model of any size can be filled in one tensor at a time.

The meta device would forget the values, and `deepspeed.zero.Init` silently loses a module's writes to its
children's parameters.
"""

import gc
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

# Tensors with this many elements are deferred. A model without any is built exactly as in plain PyTorch.
LARGE = 1 << 18
# A tensor that is written piece by piece gets its memory after this many operations.
_MAX_DEPTH = 100

aten = torch.ops.aten
_ALLOCATES = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
# These use only the shape of their first argument.
_OVERWRITES = {aten.normal_, aten.uniform_, aten.fill_, aten.zero_, aten.copy_}
_TAKES_SHAPE = _ALLOCATES | {
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_zeros, aten.new_ones, aten.new_full),
}
# These reach a tensor's memory without an operation that could be recorded.
_READS_MEMORY = {"numpy", "tolist", "resize_", "__array__", "__deepcopy__", "__dlpack__", "__reduce_ex__"}


@dataclass(frozen=True, eq=False)
class _Record:
    """How to compute the contents of one storage."""

    # Takes the tensors that `inputs` stand for, and returns a tensor over the storage.
    run: Callable[..., Tensor]
    inputs: Sequence["_View"] = ()
    # The input that `run` changes in place.
    changes: "_View | None" = None
    depth: int = 0
    age: int = field(default_factory=count().__next__)


@dataclass(frozen=True, eq=False)
class _View:
    """A deferred tensor as it was when an operation used it."""

    record: _Record
    # On the meta device, with the tensor's type, shape, strides and offset.
    layout: Tensor


class DeferredTensors(TorchDispatchMode):
    """Records what happens to large CPU tensors in its `with` block, and replays it on demand.

    It also follows where values come from: see `label`. Memory that is never written reads as NaN.
    """

    def __init__(self) -> None:
        super().__init__()
        self._records: WeakKeyDictionary[UntypedStorage, _Record] = WeakKeyDictionary()
        self._labels: WeakKeyDictionary[UntypedStorage, object] = WeakKeyDictionary()
        # Results that are still in use, so that a value that is needed twice is computed once.
        self._computed: WeakValueDictionary[_Record, UntypedStorage] = WeakValueDictionary()
        self._last_read: Any = None
        self._memory_guard = _MemoryGuard(self._allocate)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Spare the second that importing torch's compiler takes."""
        return False

    def __enter__(self) -> Self:
        self._memory_guard.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._memory_guard.__exit__(*error)
        self._last_read = None

    def placeholder(self, read: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Make a tensor whose contents `read` returns, as a new contiguous tensor, once they are needed."""
        with _disable_current_modes():
            if math.prod(shape) < LARGE:
                return read()
            return self._defer(_Record(read), torch.empty(shape, dtype=dtype, device="meta"))

    def value(self, tensor: Tensor) -> Tensor:
        """Compute a copy of a tensor's contents. The tensor itself stays a placeholder."""
        with _disable_current_modes():
            if not self._is_deferred(tensor):
                return tensor.detach().clone()
            value = self._read(tensor)
            del self._computed[self._records[tensor.untyped_storage()]]  # The caller may change it.
            return value

    def allocate_all_but(self, kept: Iterable[Tensor]) -> None:
        """Give memory and values to every deferred tensor that is still in use, other than `kept`."""
        spared = {_storage(tensor) for tensor in kept}
        if any(storage not in spared for storage in self._records):
            gc.collect()  # Modules that were built and thrown away hold on to their tensors.
        for storage in [storage for storage in self._records if storage not in spared]:
            storage.copy_(self._compute(self._records.pop(storage)))

    def label(self, tensor: Tensor, label: object) -> None:
        """Mark a tensor's values. What is computed from them inherits the label; overwriting removes it."""
        self._labels[tensor.untyped_storage()] = label

    def label_of(self, tensor: Tensor) -> object:
        """Return the label of the values that a tensor holds, or None."""
        storage = _storage(tensor)
        return None if storage is None else self._labels.get(storage)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)
        call = _Call(operation, args, kwargs)
        labels = [label for label in map(self.label_of, call.read) if label is not None]
        result = self._try_deferring(call)
        if result is None:
            result = self._run_now(call)
        for storage in map(_storage, call.written or _tensors_in(result)):
            if storage is not None and labels:
                self._labels[storage] = labels[-1]
            elif storage is not None and call.overwrites:
                self._labels.pop(storage, None)
        return result

    def _try_deferring(self, call: "_Call") -> Tensor | None:
        """Record an operation with one large result, and return that. None means that it must run now."""
        if not call.is_large or call.device.type != "cpu" or not call.returns_one_tensor:
            return None
        if any(tensor.numel() >= LARGE and not self._is_deferred(tensor) for tensor in call.read):
            return None  # The record would have to keep a copy of that input.
        if call.written:
            (target,) = call.written
            if not self._is_deferred(target):
                return None
            record = self._record(call, target)
            if record.depth > _MAX_DEPTH:
                self._allocate(target, record)
            else:
                self._records[target.untyped_storage()] = record
            return target
        layout = call.result_on_meta()
        if layout is None or layout.numel() < LARGE:
            return None
        record = self._record(call.with_dtype(layout.dtype))
        return self._defer(replace(record, run=partial(_laid_out, record.run, layout)), layout)

    def _record(self, call: "_Call", target: Tensor | None = None) -> _Record:
        """Describe `call` by its inputs as they are now. `target` is the tensor that it changes in place."""
        views: dict[Tensor, _View] = {}

        def remember(tensor: Tensor) -> Any:
            if not any(tensor is other for other in call.read):
                return _Unread(_layout(tensor), tensor.device)
            if not self._is_deferred(tensor):
                return tensor.detach().clone()
            return views.setdefault(tensor, _View(self._records[tensor.untyped_storage()], _layout(tensor)))

        stored = tree_map_only(Tensor, remember, (call.args, call.kwargs))
        inputs = sorted(views.values(), key=lambda view: view.record.age)
        generator, state = call.random_state()
        run = partial(_replay, call.operation, stored, inputs, generator, state)
        depth = 1 + max((view.record.depth for view in inputs), default=0)
        record = _Record(run, inputs, None if target is None else views.get(target), depth)
        if call.kwargs.get("generator") is not None:
            # The model's own generator must move on, and only drawing the numbers tells how far.
            self._compute(_Record(partial(_replay, call.operation, stored, inputs, None, None), inputs))
        return record

    def _run_now(self, call: "_Call") -> Any:
        for tensor in call.written:
            self._allocate(tensor)
        wanted = {tensor: self._read(tensor) for tensor in call.read if self._is_deferred(tensor)}
        self._last_read = wanted or self._last_read  # A loop over a tensor's rows computes it once.
        args, kwargs = tree_map_only(
            Tensor, lambda tensor: wanted.get(tensor, tensor), (call.args, call.kwargs)
        )
        return _run(call.operation, args, kwargs)

    def _is_deferred(self, tensor: Tensor) -> bool:
        storage = _storage(tensor)
        return storage is not None and storage in self._records

    def _defer(self, record: _Record, layout: Tensor) -> Tensor:
        storage = UntypedStorage(layout.untyped_storage().nbytes())
        self._records[storage] = record
        return _over(storage, layout)

    def _read(self, tensor: Tensor) -> Tensor:
        if not self._is_deferred(tensor):
            return tensor
        return _over(self._compute(self._records[tensor.untyped_storage()]), tensor)

    def _allocate(self, tensor: Tensor, record: _Record | None = None) -> None:
        """Turn a placeholder into an ordinary tensor."""
        if self._is_deferred(tensor):
            with _disable_current_modes():
                own = self._records.pop(tensor.untyped_storage())
                tensor.untyped_storage().copy_(self._compute(record or own))

    @torch.no_grad()
    def _compute(self, record: _Record) -> UntypedStorage:
        """Replay a record, after its inputs. An input that it changes in place is copied if others use it."""
        storage = self._computed.get(record)
        if storage is not None:
            return storage
        changed = record.changes.record if record.changes else None
        is_shared = changed is not None and changed in self._computed
        # Older inputs come first, as newer ones are often computed from them.
        storages = {view.record: self._compute(view.record) for view in record.inputs}
        if changed is not None and is_shared:
            storages[changed] = storages[changed].clone()
        elif changed is not None:
            del self._computed[changed]
        tensors = [_over(storages[view.record], view.layout) for view in record.inputs]
        storage = self._computed[record] = record.run(*tensors).untyped_storage()
        return storage


class _MemoryGuard(TorchFunctionMode):
    """Has a deferred tensor allocated before NumPy, pickle or the like looks at its memory."""

    def __init__(self, allocate: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._allocate = allocate

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", None) in _READS_MEMORY:
            self._allocate(args[0])
        return function(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Unread:
    """An argument whose values an operation does not use."""

    layout: Tensor
    device: torch.device

    def allocate(self) -> Tensor:
        shape, strides = self.layout.shape, self.layout.stride()
        return torch.empty_strided(shape, strides, dtype=self.layout.dtype, device=self.device)


class _Call:
    """One operation with its arguments, and which of those it reads and writes."""

    def __init__(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.operation, self.args, self.kwargs = operation, args, kwargs
        schema = operation._schema
        self._names = [argument.name for argument in schema.arguments]
        self._named = dict(zip(self._names, args, strict=False)) | kwargs
        self._tensors = _tensors_in(self._named)
        changed = [
            argument.name
            for argument in schema.arguments
            if argument.alias_info and argument.alias_info.is_write
        ]
        self.written = _tensors_in([self._named.get(name) for name in changed])
        self.overwrites = operation.overloadpacket in _OVERWRITES and _fills_its_storage(args[0])
        skips_first = self.overwrites or operation.overloadpacket in _TAKES_SHAPE
        self.read = self._tensors[1:] if skips_first else self._tensors
        self.returns_one_tensor = [str(result.type) for result in schema.returns] == ["Tensor"]

    @property
    def device(self) -> torch.device:
        """The device of the result."""
        return torch.device(
            self.kwargs.get("device") or (self._tensors[0].device if self._tensors else "cpu")
        )

    @property
    def is_large(self) -> bool:
        """Whether the result may be large, or lie in a large tensor."""
        if any(_storage(tensor) is None for tensor in self._tensors):
            return False
        sizes = [tensor.untyped_storage().nbytes() // tensor.element_size() for tensor in self._tensors]
        return max([math.prod(self._named.get("size") or ()), *sizes]) >= LARGE

    def result_on_meta(self) -> Tensor | None:
        """The result's type and shape, unless they depend on the inputs' values."""
        args, kwargs = tree_map_only(Tensor, _layout, (self.args, self.kwargs))
        kwargs |= {"device": "meta"} if "device" in self._names else {}
        try:
            return self.operation(*args, **kwargs)
        except (NotImplementedError, RuntimeError):
            return None

    def with_dtype(self, dtype: torch.dtype) -> "_Call":
        """Name a new tensor's type, as torch's default may have changed by the time of the replay."""
        if self._tensors:
            return self
        return _Call(self.operation, self.args, self.kwargs | {"dtype": dtype})

    def random_state(self) -> tuple[torch.Generator | None, Tensor | None]:
        """The generator that the operation draws from, and the state to replay it from."""
        if torch.Tag.nondeterministic_seeded not in self.operation.tags:
            return None, None
        own = self.kwargs.get("generator")
        if own is not None:
            return own, own.get_state()
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        return torch.default_generator, torch.Generator().manual_seed(seed).get_state()


def _replay(
    operation: Any,
    stored: Any,
    inputs: Sequence[_View],
    generator: torch.Generator | None,
    state: Tensor | None,
    *tensors: Tensor,
) -> Tensor:
    """Run a recorded operation again, with `tensors` in place of its deferred `inputs`."""
    arguments = tree_map_only(_View, dict(zip(inputs, tensors, strict=True)).__getitem__, stored)
    args, kwargs = tree_map_only(_Unread, _Unread.allocate, arguments)
    with _drawing_from(generator, state):
        return _run(operation, args, kwargs)


def _laid_out(run: Callable[..., Tensor], layout: Tensor, *tensors: Tensor) -> Tensor:
    """Give a result the strides of its placeholder, which the meta device does not always foresee."""
    result = run(*tensors)
    if result.stride() == layout.stride() and result.storage_offset() == layout.storage_offset():
        return result
    return _over(UntypedStorage(layout.untyped_storage().nbytes()), layout).copy_(result)


def _run(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result = operation(*args, **kwargs)
    if operation.overloadpacket in _ALLOCATES and result.layout == torch.strided:
        result.fill_(math.nan if result.is_floating_point() else 0)
    return result


@contextmanager
def _drawing_from(generator: torch.Generator | None, state: Tensor | None) -> Iterator[None]:
    """Put a generator in a recorded state for this block."""
    if generator is None or state is None:
        yield
        return
    before = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(before)


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _storage(tensor: Tensor) -> UntypedStorage | None:
    """None for a sparse tensor, or a lazy module's parameter."""
    is_plain = tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor)
    return tensor.untyped_storage() if is_plain else None


def _fills_its_storage(tensor: Tensor) -> bool:
    storage = _storage(tensor)
    return storage is not None and tensor.numel() * tensor.element_size() == storage.nbytes()


def _layout(tensor: Tensor) -> Tensor:
    return _over(UntypedStorage(tensor.untyped_storage().nbytes(), device="meta"), tensor)


def _over(storage: UntypedStorage, layout: Tensor) -> Tensor:
    """A tensor with the type, shape, strides and offset of `layout`, over this storage."""
    tensor = torch.empty(0, dtype=layout.dtype, device=storage.device)
    return tensor.set_(storage, layout.storage_offset(), layout.shape, layout.stride())
