"""Two sums over partitioned values that do not depend on the partitions: a norm and a fingerprint.

Both add integers, for which order does not matter.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from ds_train.distributed.ranks import Ranks
from ds_train.util.seeds import derive_seed
from ds_train.zero import internals

# The largest value is scaled to just under 2**25, so a row's squares add up to less than 2**62.
_VALUE_BITS = 25
_ROW = 1 << 12
# A row's sum is split into two digits of this many bits, which can be added for 2**44 values.
_DIGIT_BITS = 31
# A chunk fits a CPU's cache, or keeps a GPU busy.
_CPU_CHUNK = 1 << 16
_GPU_CHUNK = 1 << 24


def order_free_norm(tensors: Sequence[Tensor], ranks: Ranks) -> Tensor:
    """Compute the Euclidean norm of all ranks' flat fp32 tensors, as if they were one.

    Squares are rounded down to a grid of about 2**-50 of the largest.

    Returns:
        An fp64 scalar on the device, which is infinite if any value is not finite.
    """
    extremes = [extreme for tensor in tensors if len(tensor) for extreme in tensor.aminmax()]
    largest = torch.stack([*extremes, tensors[0].new_zeros(())]).abs().max()
    largest = largest.nan_to_num(nan=torch.inf, posinf=torch.inf)
    if ranks.world > 1:
        distributed.all_reduce(largest, distributed.ReduceOp.MAX)
    scale = (2**_VALUE_BITS / largest.clamp(1e-30, 3e38).double()).float() * 0.99

    row_sums = [largest.new_zeros(1, dtype=torch.int64)]
    for chunk in (chunk for tensor in tensors for _, chunk in _chunks(tensor)):
        rows = functional.pad(chunk, (0, -len(chunk) % _ROW)).view(-1, _ROW)
        row_sums.append(rows.mul_(scale).square_().long().sum(1))
    sums = torch.cat(row_sums)
    digits = torch.stack([(sums >> _DIGIT_BITS).sum(), (sums % 2**_DIGIT_BITS).sum()])
    high, low = ranks.sum(digits).double()
    norm = (high * 2**_DIGIT_BITS + low).sqrt() / scale
    return torch.where(largest.isfinite(), norm, torch.inf)


def weights_fingerprint(engine: Any, optimizer: torch.optim.Optimizer, ranks: Ranks) -> str:
    """Hash the fp32 weights that train under DeepSpeed's `engine`, to 12 hexadecimal digits.

    Each value's bits are multiplied by an odd number that stands for its name and place, and the products
    are added modulo 2**64. So any one changed bit changes the result. All ranks call this together.
    """
    sums = [torch.zeros((), dtype=torch.int64, device=ranks.device)]
    for name, parameter in engine.module.named_parameters():
        owned = internals.owned_fragment(engine, optimizer, parameter)
        if not owned:
            continue
        first_place = derive_seed(name) % 2**40 + owned.start
        for start, chunk in _chunks(owned.of(owned.flat)):
            first = 2 * (first_place + start) + 1
            factors = torch.arange(first, first + 2 * len(chunk), 2, device=chunk.device)
            sums.append(factors.mul_(chunk.view(torch.int32)).sum().to(ranks.device))
    total = torch.stack(sums).sum()
    if engine.zero_optimization_stage():  # At stage 0, each rank owns everything.
        ranks.sum(total)
    return hashlib.blake2b(str(total.item()).encode(), digest_size=6).hexdigest()


def _chunks(tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield the start and the values of each chunk of a flat tensor."""
    size = _GPU_CHUNK if tensor.is_cuda else _CPU_CHUNK
    for start in range(0, len(tensor), size):
        yield start, tensor[start : start + size]
