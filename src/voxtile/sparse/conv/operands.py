"""Operands in the layout that wide loads need."""

import torch.nn.functional as F
from torch import Tensor

from voxtile.runtime.indexing import LEAST_SIDE, VECTOR_BYTES, power_of_two, round_up


def aligned_channels(channels: int, item_size: int) -> int:
    """The least width from `channels` up at which each row starts on a whole load."""
    vector = VECTOR_BYTES // item_size
    if channels < LEAST_SIDE:  # several taps then share one product
        return max(power_of_two(channels), 2)
    return round_up(channels, vector)


def aligned(values: Tensor, groups: int = 1) -> Tensor:
    """`values`, contiguous and with each group of its last axis aligned. Copies only if need be."""
    channels = values.shape[-1] // groups
    missing = aligned_channels(channels, values.itemsize) - channels
    if missing:
        values = F.pad(values.unflatten(-1, (groups, channels)), (0, missing)).flatten(-2)
    return values.contiguous()
