"""Run a step's forward and backward passes so that any model comes out as in plain PyTorch, or is refused."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

from torch import Tensor, nn

from data_tools.errors import UserError
from ds_train.config import Recipe
from ds_train.distributed.ranks import Ranks
from ds_train.modeling.blocks import cache_configs, caches_off
from ds_train.modeling.extra_state import read_extra_state
from ds_train.modeling.refusals import sparse_gradient_error
from ds_train.zero import internals
from ds_train.zero.buffers import Buffers
from ds_train.zero.exact_gradients import ExactGradients
from ds_train.zero.lockstep import Lockstep
from ds_train.zero.same_graph import prepare_stage3, same_graph
from ds_train.zero.stage3 import RefuseEmptyParameters, support_custom_outputs
from ds_train.zero.weight_rewrites import WeightWatch, writes_through_data

Result = TypeVar("Result")


class GradientWatch:
    """Notes which parameters get a gradient. Make it before DeepSpeed adds hooks that take gradients away."""

    def __init__(self, model: nn.Module) -> None:
        self.names = {
            parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        self.reached: set[Tensor] = set()
        for parameter in self.names:
            parameter.register_post_accumulate_grad_hook(self._note)

    def _note(self, parameter: Any) -> None:
        if parameter.grad is None:
            return
        if parameter.grad.is_sparse:
            raise sparse_gradient_error(self.names[parameter])
        self.reached.add(parameter)


class Passes:
    """Runs a step's passes through DeepSpeed's `engine`, and watches for what ZeRO would get wrong.

    Within `step`, call `forward` and `backward` for each micro-batch. Then call `finish`.
    """

    def __init__(
        self,
        engine: Any,
        gradients: GradientWatch,
        exact: ExactGradients | None,
        recipe: Recipe,
        ranks: Ranks,
    ) -> None:
        train = recipe.train
        self._exact = exact
        self._engine = engine
        self._gradients = gradients
        self._ranks = ranks
        self._stage = engine.zero_optimization_stage()
        self._weights = WeightWatch(engine.module)
        self._buffers = Buffers(engine.module, ranks, recomputes=train.checkpoint_activations)
        self._caches = cache_configs(engine.module) if train.checkpoint_activations else []
        self._backward = internals.robust_backward(engine)
        self._lockstep = None
        if ranks.world > 1 and internals.reduces_during_backward(engine):
            self._lockstep = Lockstep(engine, ranks.roll_call)
        elif ranks.world > 1 and not exact:
            internals.pad_missing_gradients(engine, ranks.roll_call)
        if self._stage == 3:
            support_custom_outputs(engine.module)
        if self._stage == 3 and exact:
            prepare_stage3(engine.module)
        # Compiled code would be compiled once with that check and once without.
        self._may_check_empty = self._stage == 3 and not recipe.compiles(on_gpu=ranks.device.type == "cuda")
        self._kinds_seen: set[Hashable] = set()
        self._has_absorbed = False
        # Reading it may wait for the device, so only the first step is checked.
        self._first_extra_state = read_extra_state(engine.module) if ranks.world > 1 else {}

    @contextmanager
    def step(self) -> Iterator[None]:
        """Surround all of a step's passes. If they fail, the buffers are put back."""
        self._weights.begin_step()
        self._buffers.begin_step()
        self._used: set[Tensor] = set()
        buffers = self._buffers.saved()
        writes = writes_through_data(self._weights.names, buffers)
        if self._exact:
            self._exact.begin_step()
        graph = same_graph(self._engine.module, self._stage) if self._exact else nullcontext()
        try:
            with writes as self._written, caches_off(self._caches), graph:
                yield
        except Exception:
            self.undo()
            raise
        self._buffers.note_changed(buffers[tensor] for tensor in self._written if tensor in buffers)

    def forward(
        self,
        compute: Callable[[], tuple[Result, Tensor | None]],
        kind: Hashable,
        index: int,
        is_counted: bool,
    ) -> tuple[Result, Any]:
        """Run one micro-batch's forward pass, and return what `compute` returns.

        Args:
            compute: Returns a result and the loss, or None in a pass without gradients. It may be called
                again, and must then draw the same random numbers.
            kind: The kind of batch and of pass, the same on every rank.
            index: The micro-batch's place among this rank's.
            is_counted: False for a filler.
        """
        if index == 0:
            self._buffers.begin_pass()

        def attempt() -> tuple[Result, Tensor | None]:
            with ExitStack() as stack:
                stack.enter_context(self._buffers.forward(self._ranks.rank + index * self._ranks.world))
                if self._may_check_empty and kind not in self._kinds_seen:
                    stack.enter_context(RefuseEmptyParameters(self._engine.module))
                return compute()

        result, loss = self._lockstep.run(kind, attempt) if self._lockstep else attempt()
        self._kinds_seen.add(kind)
        self._buffers.keep(is_counted, is_first_pass=loss is None)
        return result, loss

    def backward(self, loss: Tensor, is_counted: bool) -> None:
        """Backpropagate a micro-batch's scaled loss, and note which parameters a counted one reaches."""
        self._gradients.reached.clear()
        summing = self._exact.backward(is_counted=is_counted) if self._exact else nullcontext()
        with self._buffers.backward(), summing:
            self._backward(loss)
        if is_counted:
            self._used |= self._gradients.reached

    def finish(self, statistics: Mapping[str, Tensor]) -> tuple[set[str], list[Tensor]]:
        """Agree with the other ranks on what the step's passes did, and merge the buffers.

        Args:
            statistics: This rank's sums from `Outcome.statistics`.

        Returns:
            The names of the parameters that no rank gave a gradient, and values that must be finite.

        Raises:
            UserError: On every rank, if any has seen something that would make the update wrong.
        """
        has_one_copy = self._stage == 0 and self._ranks.world == 1
        problem = (
            self._weights.problem(self._written, allows_writes=has_one_copy)
            or self._buffers.problem
            or self._check_extra_state()
        )
        shapes = sorted((name, tuple(value.shape)) for name, value in statistics.items())
        unused = [name for parameter, name in self._gradients.names.items() if parameter not in self._used]
        try:
            problems, all_shapes, all_unused = zip(
                *self._ranks.roll_call((problem, shapes, unused)), strict=True
            )
            if any(problems):
                raise UserError(next(filter(None, problems)))
            _require_same_shapes(all_shapes)
        except Exception:
            self.undo()
            raise
        return set(unused).intersection(*all_unused), self._buffers.merge()

    def _check_extra_state(self) -> str | None:
        """Describe the problem if the first step changed a module's extra state. Otherwise return None."""
        before = self._first_extra_state
        self._first_extra_state = {}
        after = read_extra_state(self._engine.module) if before else {}
        for name in before:
            if repr(before[name]) != repr(after[name]):
                return (
                    f"the model's forward pass changes {name}, so each rank would keep its own. "
                    "Train on one rank (--ranks=1), or update it in Engine.absorb."
                )
        return None

    @contextmanager
    def absorbing(self) -> Iterator[None]:
        """Surround `Engine.absorb`. The first time, refuse it if it uses parameters in a way that is lost."""
        if self._has_absorbed:
            yield
            return
        self._has_absorbed = True
        self._weights.begin_step()
        with ExitStack() as stack:
            written = stack.enter_context(writes_through_data(self._weights.names))
            if self._stage == 3:
                stack.enter_context(RefuseEmptyParameters(self._engine.module))
            yield
        for name, parameter in self._weights.rewritten(written).items():
            if self._stage == 3 or (self._stage > 0 and parameter.requires_grad):
                raise UserError(
                    f"Engine.absorb changes the parameter {name}, and ZeRO-{self._stage} would undo that. "
                    "Make it a buffer, or train with deepspeed=zero0 and precision=fp32."
                )

    def undo(self) -> None:
        """Put the buffers back as the step found them."""
        self._buffers.undo_step()


def _require_same_shapes(shapes_by_rank: tuple[list[tuple[str, tuple[int, ...]]], ...]) -> None:
    """Refuse statistics that cannot be summed, given each rank's (name, shape) pairs."""
    sets = list(map(set, shapes_by_rank))
    uneven = sorted({name for name, _ in set.union(*sets) - set.intersection(*sets)})
    if uneven:
        raise UserError(
            f"Outcome.statistics has {', '.join(uneven)} in different shapes on different ranks. "
            "Return sums whose shape does not depend on the batch."
        )
