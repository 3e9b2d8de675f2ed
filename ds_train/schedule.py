"""The learning rate, as a pure function of the step."""

import math
from fractions import Fraction

from ds_train.config import Optim


def in_steps(steps_or_share: float, total: int) -> int:
    return int(steps_or_share) if steps_or_share >= 1 else math.floor(Fraction(str(steps_or_share)) * total)


def learning_rate(optim: Optim, done: int, total: int, scale: float = 1.0) -> float:
    """The rate of a group with this `scale`, once `done` of `total` steps are behind it."""
    cooldown = in_steps(optim.cooldown, total)
    cooling = min(1.0, (total - done) / cooldown) if cooldown else 1.0
    return max(optim.min_lr, optim.lr * scale * _share_of_peak(optim, done, total) * cooling)


def _share_of_peak(optim: Optim, done: int, total: int) -> float:
    warmup = in_steps(optim.warmup, total)
    if done < warmup:
        return done / warmup
    decayed = (done - warmup) / max(1, total - warmup)
    match optim.schedule:
        case "linear":
            return 1 - decayed
        case "cosine":
            return (1 + math.cos(math.pi * decayed)) / 2
        case "step":
            return optim.gamma ** sum(done >= in_steps(milestone, total) for milestone in optim.milestones)
        case "constant":
            return 1.0
