"""Compare the image-text task with transformers' own forward pass."""

import torch

from ds_train.toolkit.contrastive import gather_step, with_contrasts
from tests.support.engines import batch_of


def step_loss(engine, model, data, parts):
    """Backpropagate a step's micro-batches as the trainer does. Returns its loss."""
    batches = [batch_of(engine, data, rows, training=False) for rows in parts]
    with torch.no_grad():
        step = gather_step(
            [engine.pairs(model, one) for one in batches], len(parts), len(parts[0]), torch.clone
        )
    total = 0.0
    for batch in batches:
        loss = with_contrasts(engine.losses(model, batch), step).sums["contrastive"] / sum(map(len, parts))
        loss.backward()
        total += loss.item()
    return total


def assert_same_gradients(model, reference, tolerance):
    """Each tensor's error is judged against its own norm, apart from those that are only rounding noise."""
    expected = {name: one.grad for name, one in reference.named_parameters() if one.grad is not None}
    found = {name: one.grad for name, one in model.named_parameters() if one.grad is not None}
    assert found.keys() == expected.keys()
    noise = 1e-3 * max(gradient.norm() for gradient in expected.values())
    errors = {
        name: float((found[name] - one).norm() / (one.norm() + noise)) for name, one in expected.items()
    }
    assert max(errors.values()) < tolerance, max(errors, key=errors.get)
    return max(errors.values())
