"""Operands in the layout that products and wide loads need."""

from dataclasses import dataclass
from functools import cache

import torch.nn.functional as F
from torch import Tensor

from voxtile.runtime.indexing import LEAST_SIDE, VECTOR_BYTES, power_of_two, round_up


@dataclass(frozen=True, eq=False)  # there is one of each, so caches need not hash its sizes
class WeightView:
    """How a product reads a contiguous weight [Co, *kernel, Ci / groups]."""

    stored: tuple[int, ...]
    groups: int
    is_transposed: bool  # as for the input's gradient
    outputs: int  # of all groups
    is_depthwise: bool

    def of(self, weight: Tensor) -> Tensor:
        """[groups, outputs, taps, inputs]."""
        flat = weight.view(self.groups, self.stored[0] // self.groups, -1, self.stored[-1])
        return flat.transpose(1, 3) if self.is_transposed else flat


@cache
def weight_view(shape: tuple[int, ...], channels: int, is_transposed: bool) -> WeightView:
    """For a convolution of `channels` input channels."""
    groups, outputs = channels // shape[-1], channels if is_transposed else shape[0]
    return WeightView(shape, groups, is_transposed, outputs, 1 < groups == channels == shape[0])


def aligned_channels(channels: int, item_size: int) -> int:
    """The least width from `channels` up at which each row starts on a whole load."""
    vector = VECTOR_BYTES // item_size
    if channels < LEAST_SIDE:  # several taps then share one product
        return max(power_of_two(channels), 2)
    return round_up(channels, vector)


def aligned(values: Tensor, groups: int) -> Tensor:
    """`values`, contiguous and with each group of its last axis aligned. Copies only if need be."""
    channels = values.shape[-1] // groups
    missing = aligned_channels(channels, values.itemsize) - channels
    if missing:
        values = F.pad(values.unflatten(-1, (groups, channels)), (0, missing)).flatten(-2)
    return values.contiguous()
