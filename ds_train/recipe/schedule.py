"""The learning rate and the weight decay, as pure functions of the step."""

import math
from fractions import Fraction

from ds_train.config import Optim


def in_steps(steps_or_share: float, total: int) -> int:
    """Convert a length to steps. A value below 1 is a share of the run's `total` steps."""
    return int(steps_or_share) if steps_or_share >= 1 else math.floor(Fraction(str(steps_or_share)) * total)


def learning_rate(optim: Optim, done: int, total: int, scale: float = 1.0) -> float:
    """Return the learning rate for the next step.

    Args:
        done: The number of steps already taken.
        total: The length of the run in steps.
        scale: The parameter group's multiple of `optim.lr`.
    """
    if scale == 0:
        return 0.0  # The group is meant to stay as it is, so `min_lr` does not apply.
    cooldown = in_steps(optim.cooldown, total)
    cooldown_factor = min(1.0, (total - done) / cooldown) if cooldown else 1.0
    return max(optim.min_lr, optim.lr * scale * _share_of_peak(optim, done, total) * cooldown_factor)


def weight_decay(optim: Optim, done: int, total: int) -> float:
    """Return the weight decay for the next step, once `done` of `total` steps are taken."""
    if optim.final_weight_decay is None:
        return optim.weight_decay
    return _interpolate(optim.final_weight_decay, optim.weight_decay, _cosine(done / max(1, total - 1)))


def _share_of_peak(optim: Optim, done: int, total: int) -> float:
    """Return the schedule's factor on the peak rate, before the cooldown and the floor."""
    warmup = in_steps(optim.warmup, total)
    if done < warmup:
        return _interpolate(optim.warmup_ratio, 1, done / warmup)
    # The last step has exactly the final ratio. Without one, zero comes a step later, so it still learns.
    end = total if optim.final_ratio is None else total - 1
    progress = max(0.0, (done - warmup) / max(1, end - warmup) - optim.hold) / (1 - optim.hold)
    match optim.schedule:
        case "linear":
            return _interpolate(optim.final_ratio or 0, 1, 1 - progress)
        case "cosine":
            return _interpolate(optim.final_ratio or 0, 1, _cosine(progress))
        case "step":
            return optim.gamma ** sum(done >= in_steps(milestone, total) for milestone in optim.milestones)
        case "constant":
            return 1.0


def _cosine(progress: float) -> float:
    """Fall from 1 to 0 along half a cosine, as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


def _interpolate(start: float, stop: float, share: float) -> float:
    return start + (stop - start) * share
