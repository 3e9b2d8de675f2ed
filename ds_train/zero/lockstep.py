"""Stop ranks that take different paths through a model, where ZeRO needs them to take the same one.

ZeRO-2 pairs the ranks' gradients in the order in which they arrive, so the ranks compare that order before
each backward pass. ZeRO-3 also gathers each module's weights as it is called, and a rank that called another
module would hang the rest. Comparing before every module is slow, so that is done once, and gives a route.
A rank that later leaves the route drops its forward pass, and only takes part in the gathers that remain.
Then all repeat the pass, comparing again, which ends in a new route or in an error that names the modules.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from data_tools.errors import UserError
from ds_train.distributed.roll_call import RollCall
from ds_train.zero import internals

Result = TypeVar("Result")
# The type of the autograd nodes at which gradients reach parameters.
_ACCUMULATE_GRAD = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


class _LeftRouteError(BaseException):
    """Ends a forward pass. A model's own `except Exception` lets it through."""


class Lockstep:
    """Runs forward passes under DeepSpeed's `engine`, and checks that all ranks took the same path."""

    def __init__(self, engine: Any, roll_call: RollCall) -> None:
        self._engine = engine
        self._roll_call = roll_call
        self._stage = engine.zero_optimization_stage()
        model: nn.Module = engine.module
        self._names: dict[Any, str] = {module: name or "the model" for name, module in model.named_modules()}
        self._names |= {parameter: name for name, parameter in model.named_parameters()}
        self._ordered = {
            parameter for parameter in model.parameters() if not internals.is_in_leaf_module(parameter)
        }
        self._routes: dict[Hashable, list[internals.Fetch]] = {}

    def run(
        self, pass_type: Hashable, forward: Callable[[], tuple[Result, Tensor | None]]
    ) -> tuple[Result, Any]:
        """Run a forward pass on every rank, and return what it returns.

        Args:
            pass_type: The same on every rank. Passes of one type are expected to call the same modules.
            forward: Returns a result, and the loss if a backward pass is to follow. It may be called twice.

        Raises:
            UserError: On every rank, if they took different paths.
        """
        returned: tuple[Result, Tensor | None] | None
        if self._stage < 3:
            returned = forward()
        elif pass_type in self._routes:
            returned = self._follow(self._routes[pass_type], forward)
        else:
            returned = self._explore(pass_type, forward)
        orders = self._roll_call(self._gradient_order(returned[1]) if returned else None)
        complete = [order for order in orders if order is not None]
        if returned is None or len(complete) < len(orders):
            del returned, self._routes[pass_type]
            return self.run(pass_type, forward)
        if any(order != complete[0] for order in complete):
            raise self._error(_first_difference(complete))
        return returned

    def _follow(self, route: list[internals.Fetch], forward: Callable[[], Result]) -> Result | None:
        """Run the pass if it keeps to the route, and otherwise return None."""
        done = 0

        def check(fetch: internals.Fetch) -> None:
            nonlocal done
            if (
                done == len(route)
                or fetch.action != route[done].action
                or fetch.target is not route[done].target
            ):
                raise _LeftRouteError
            done += 1

        try:
            with internals.reporting_fetches(self._engine, check):
                result = forward()
            if done == len(route):
                return result
        except _LeftRouteError:
            pass
        internals.repeat_fetches(self._engine, route[done:])
        return None

    def _explore(self, pass_type: Hashable, forward: Callable[[], Result]) -> Result:
        """Run the pass, comparing with the other ranks before each gather, and remember its route."""
        route = []

        def compare(action: str, name: str) -> None:
            places = self._roll_call((action, name))
            if len(set(places)) > 1:
                raise self._error([name for action, name in places if action != "leave"])

        def check(fetch: internals.Fetch) -> None:
            compare(fetch.action, self._names[fetch.target])
            if fetch.action != "borrow":  # From then on, entering the module fetches that parameter too.
                route.append(fetch)

        with internals.reporting_fetches(self._engine, check):
            result = forward()
        compare("leave", "losses")
        self._routes[pass_type] = route
        return result

    def _gradient_order(self, loss: Tensor | None) -> list[str]:
        """Name the parameters that the loss depends on, in the order in which their gradients will be ready.

        Autograd runs later operations first, so a gradient is ready once its parameter's first use has run.
        """
        if loss is None or loss.grad_fn is None:
            return []
        first_use: dict[Any, tuple[int, int]] = {}
        waiting: list[Any] = [loss.grad_fn]
        seen = {None}
        while waiting:
            node = waiting.pop()
            for input_index, (source, _) in enumerate(node.next_functions):
                if type(source) is _ACCUMULATE_GRAD:
                    use = (-node._sequence_nr(), input_index)
                    first_use[source] = max(use, first_use.get(source, use))
                elif source not in seen:
                    seen.add(source)
                    waiting.append(source)
        leaves = (source.variable for source in sorted(first_use, key=first_use.__getitem__))
        return [self._names[leaf] for leaf in leaves if leaf in self._ordered]

    def _error(self, names: Sequence[str]) -> UserError:
        """Make the error for ranks that parted at these modules or parameters."""
        return UserError(
            f"ranks took different paths through the model, at {' and '.join(sorted(set(names)))}. "
            f"ZeRO-{self._stage} with these settings needs every micro-batch to use the same modules and "
            "parameters in the same order. Set deepspeed=zero1, which does not."
        )


def _first_difference(orders: list[list[str]]) -> list[str]:
    """Name a parameter that only some ranks use, or else those at which their orders part."""
    shared = set(orders[0]).intersection(*orders)
    partly_used = [name for order in orders for name in order if name not in shared]
    return partly_used[:1] or next(list(names) for names in zip_longest(*orders) if len(set(names)) > 1)
