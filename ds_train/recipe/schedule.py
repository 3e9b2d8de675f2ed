"""The learning rate and the weight decay, as pure functions of the step."""

import math
from fractions import Fraction

from ds_train.config import Optim


def in_steps(steps_or_share: float, total: int) -> int:
    return int(steps_or_share) if steps_or_share >= 1 else math.floor(Fraction(str(steps_or_share)) * total)


def learning_rate(optim: Optim, done: int, total: int, scale: float = 1.0) -> float:
    """The rate of a group with this `scale`, once `done` of `total` steps are behind it."""
    if scale == 0:
        return 0.0  # The group is meant to stay as it is, so `min_lr` does not apply.
    cooldown = in_steps(optim.cooldown, total)
    cooling = min(1.0, (total - done) / cooldown) if cooldown else 1.0
    return max(optim.min_lr, optim.lr * scale * _share_of_peak(optim, done, total) * cooling)


def weight_decay(optim: Optim, done: int, total: int) -> float:
    if optim.final_weight_decay is None:
        return optim.weight_decay
    return _between(optim.final_weight_decay, optim.weight_decay, _cosine(done / max(1, total - 1)))


def _share_of_peak(optim: Optim, done: int, total: int) -> float:
    warmup = in_steps(optim.warmup, total)
    if done < warmup:
        return _between(optim.warmup_ratio, 1, done / warmup)
    # A final ratio is the last step's own. Zero is reached a step later, so that the last one still learns.
    end = total if optim.final_ratio is None else total - 1
    decayed = max(0.0, (done - warmup) / max(1, end - warmup) - optim.hold) / (1 - optim.hold)
    match optim.schedule:
        case "linear":
            return _between(optim.final_ratio or 0, 1, 1 - decayed)
        case "cosine":
            return _between(optim.final_ratio or 0, 1, _cosine(decayed))
        case "step":
            return optim.gamma ** sum(done >= in_steps(milestone, total) for milestone in optim.milestones)
        case "constant":
            return 1.0


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _between(start: float, stop: float, share: float) -> float:
    return start + (stop - start) * share
