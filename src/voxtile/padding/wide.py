"""The gradient of a wide replicate pad, in which one thread would add too many copies in turn."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from voxtile.dtypes import FLOATS, widened
from voxtile.padding.geometry import fold_layout
from voxtile.padding.launches import MOST_COPIES, Shape

# Within these limits, the time saved on Hopper repays the further launches.
LEAST_INNER_COPIES = 8
LEAST_INNER_LENGTH = 64
MOST_LENGTH_FOR_A_COPY = 256
LEAST_ELEMENTS = 2**24


@lru_cache(maxsize=1024)
def wide_axis(
    shape: Shape, strides: Shape, dtype: torch.dtype, amounts: Shape, modes: tuple[str, ...]
) -> int | None:
    """The axis to give to `fold_ends_apart`, if that pays."""
    if dtype not in FLOATS or 0 in shape:
        return None
    layout = fold_layout(shape, strides, amounts, modes)
    copies = {
        index: 1 + max(before, after)
        for index, (mode, length, before, after) in enumerate(layout.axes)
        if mode == "replicate" and length > 1 and min(before, after) >= 0
    }
    # On the innermost axis, a border holds up a tile in every row.
    inner = layout.order[0]
    count, length = copies.get(inner, 1), layout.shape[inner]
    is_wide = count >= LEAST_INNER_COPIES and length <= count * MOST_LENGTH_FOR_A_COPY
    if is_wide and length >= LEAST_INNER_LENGTH and math.prod(shape) >= LEAST_ELEMENTS:
        return inner
    if math.prod(copies.values()) >= MOST_COPIES:
        return max(copies, key=copies.__getitem__)
    return None


def fold_ends_apart(
    fold: Callable[..., Tensor], grad: Tensor, amounts: Shape, modes: tuple[str, ...], axis: int
) -> Tensor:
    """Crop the axis, then make its two end slices from the sums of their copies."""
    back = grad.dim() - 1 - axis
    before, after = amounts[2 * back : 2 * back + 2]
    out = fold(grad, amounts, (*modes[:back], "constant", *modes[back + 1 :]))
    ends = grad.new_empty((2, *grad.select(axis, 0).shape), dtype=widened(grad.dtype))
    for end, start, copies in (0, 0, before + 1), (1, -after - 1, after + 1):
        torch.sum(grad.narrow(axis, start, copies), axis, dtype=ends.dtype, out=ends[end])
    if any(others := amounts[: 2 * back] + amounts[2 * back + 2 :]):
        ends = fold(ends, others, modes[:back] + modes[back + 1 :])
    out.movedim(axis, 0)[:: out.shape[axis] - 1] = ends
    return out
