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


def aligned(values: Tensor) -> Tensor:
    """`values`, contiguous and with its last axis aligned. Copies only where it is not already."""
    channels = values.shape[-1]
    missing = aligned_channels(channels, values.element_size()) - channels
    return (F.pad(values, (0, missing)) if missing else values).contiguous()
