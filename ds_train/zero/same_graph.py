"""Give autograd's graph the same shape at every ZeRO stage, for `run.deterministic`.

ZeRO-3 changes the graph in two ways, and an exact run makes the same changes at the other stages:

- It puts an identity node on each module's inputs and outputs, to learn when its backward pass starts and
  ends. That regroups sums. If a module uses its input twice, and a residual uses it too, the gradient is
  r + (a + b) with the node and (r + a) + b without.
- It has a `linear` of its own, which rounds the product before it adds the bias.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from ds_train.zero import internals
from ds_train.zero.stage3 import replace_hidden


def prepare_stage3(model: nn.Module) -> None:
    """Keep ZeRO-3's `linear` out of evaluation, and its nodes off inputs that get none at other stages."""
    internals.restore_linear()
    for module in internals.boundary_modules(model):
        internals.replace_input_hook(module, _with_nodes)


@contextmanager
def same_graph(model: nn.Module, stage: int) -> Iterator[None]:
    """Surround a step's passes, and have them build the graph of ZeRO-3."""
    with internals.stage3_linear(), ExitStack() as hooks:
        for module in internals.boundary_modules(model) if stage < 3 else ():
            hooks.enter_context(module.register_forward_pre_hook(_on_inputs))
            hooks.enter_context(module.register_forward_hook(_on_output))
        yield


def _with_nodes(inputs: tuple[Any, ...], add_node: Callable[[Tensor], Tensor]) -> tuple[Any, ...]:
    """Add one node for each distinct tensor that needs a gradient.

    Tensors inside containers get none, since a module may change its caller's list.
    """
    distinct = {id(value): value for value in inputs if isinstance(value, Tensor) and value.requires_grad}
    nodes = {key: add_node(tensor) for key, tensor in distinct.items()}
    return tuple(nodes.get(id(value), value) for value in inputs)


def _identity(tensor: Tensor) -> Tensor:
    if not tensor.requires_grad or tensor.is_sparse:
        return tensor
    return tensor.view_as(tensor)


def _on_inputs(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return _with_nodes(inputs, _identity)


def _on_output(module: nn.Module, inputs: Any, output: Any) -> Any:
    return replace_hidden(internals.map_tensors(_identity, output), _identity, set(), is_hidden=False)
