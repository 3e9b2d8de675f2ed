"""Switch a model between training and evaluation, and keep what its author left in evaluation mode there."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


def start_training(model: nn.Module) -> nn.Module:
    """Put a model that has just been built in training mode, and return it.

    Modules that were left in evaluation mode, such as a frozen BatchNorm, stay in it. If the whole model
    is in evaluation mode, as `from_pretrained` leaves it, that says nothing about its parts, and all train.
    """
    is_wholly_evaluating = not any(module.training for module in model.modules())
    _train_except(model, [] if is_wholly_evaluating else _evaluating_modules(model))
    return model


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put a training model in evaluation mode, and afterwards return each module to the mode that it had."""
    kept = _evaluating_modules(model)
    model.eval()
    try:
        yield
    finally:
        _train_except(model, kept)


def _evaluating_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if not module.training]


def _train_except(model: nn.Module, kept: list[nn.Module]) -> None:
    model.train()  # A module may override this, to freeze some of its children.
    for module in kept:
        module.training = False
