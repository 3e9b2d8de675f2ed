"""Attention within consecutive segments of a sequence, such as packed conversations or an image's scales."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_FLASH_DTYPES = (torch.bfloat16, torch.float16)


class Segments(NamedTuple):
    """How a batch's sequences are cut. Every sequence is cut alike."""

    lengths: Sequence[int]
    # int32 [batch · segments + 1]: where each segment starts if the sequences lie end to end, and the end.
    bounds: Tensor
    longest: int


def segments_of(lengths: Sequence[int], batch: int, device: torch.device) -> Segments:
    """Describe `batch` sequences that each consist of segments of these lengths."""
    bounds = torch.tensor([0, *list(lengths) * batch]).cumsum(0, dtype=torch.int32)
    return Segments(lengths, bounds.to(device, non_blocking=True), max(lengths))


def attend_within_segments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    window: int | None = None,
) -> Tensor:
    """Let each position attend only within its segment, without computing the products between segments.

    Args:
        query: [batch, positions, heads, head width]. `key` and `value` may have fewer heads.
        window: For causal attention, how many of the latest positions each one sees.

    Returns:
        [batch, positions, heads, head width].
    """
    if _has_flash_kernel(query):
        flat = [tensor.flatten(0, 1) for tensor in (query, key, value)]
        sizes = (segments.bounds, segments.bounds, segments.longest, segments.longest)
        sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        # One kernel for all segments. torch's public `varlen_attn` has no dropout.
        flash = torch.ops.aten._flash_attention_forward
        return flash(*flat, *sizes, dropout, is_causal, False, scale=scale, **sides)[0].view(query.shape)

    def attend(parts: Sequence[Tensor], mask: Tensor | None) -> Tensor:
        queries, keys, values = (part.transpose(1, 2) for part in parts)
        length = queries.shape[2]
        if is_causal and (mask is not None or (window and length > window)):
            position = torch.arange(length, device=query.device)
            distance = position[:, None] - position
            band = (distance >= 0) & (distance < (window or length))
            mask = band if mask is None else mask & band
        repeats = queries.shape[1] // keys.shape[1]
        if repeats > 1:
            keys = keys.repeat_interleave(repeats, dim=1)
            values = values.repeat_interleave(repeats, dim=1)
        return functional.scaled_dot_product_attention(
            queries, keys, values, mask, dropout, is_causal and mask is None, scale=scale
        ).transpose(1, 2)

    if torch.compiler.is_compiling():  # A loop would be compiled anew for each list of lengths.
        positions = torch.arange(query.shape[1], device=query.device)
        segment = torch.bucketize(positions, segments.bounds, right=True)
        return attend((query, key, value), segment[:, None] == segment)
    pieces = (tensor.split(list(segments.lengths), dim=1) for tensor in (query, key, value))
    return torch.cat([attend(parts, None) for parts in zip(*pieces, strict=True)], dim=1)


def _has_flash_kernel(query: Tensor) -> bool:
    """Whether FlashAttention takes this query: in 16 bits, on a GPU from Ampere on."""
    width = query.shape[-1]
    is_suitable = query.is_cuda and query.dtype in _FLASH_DTYPES and width % 8 == 0 and width <= 128
    return is_suitable and torch.cuda.get_device_capability()[0] >= 8
