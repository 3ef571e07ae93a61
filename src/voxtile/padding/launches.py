"""The kernel launch for a call, planned once for each shape and kept."""

import math
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import torch

from voxtile.dtypes import COMMON, WORDS
from voxtile.padding.geometry import Layout, fold_layout, pad_layout
from voxtile.padding.merging import Source
from voxtile.padding.planning import Plan, plan_launch

if TYPE_CHECKING:
    from voxtile.runtime.launch import Kernel, Variant

Shape = tuple[int, ...]
MOST_COPIES = 512  # of one element, in a small gradient


class Launch(NamedTuple):
    shape: list[int]  # of the result
    strides: list[int]
    programs: int
    variant: "Variant"


def _bound(kernel: "Kernel", layout: Layout, plan: Plan) -> Launch:
    variant = kernel.bind(plan.walk, plan.axes, **plan.constants)
    return Launch(layout.shape, layout.strides, plan.programs, variant)


@lru_cache(maxsize=1024)
def pad_launch(
    shape: Shape,
    strides: Shape,
    dtype: torch.dtype,
    aligned: bool,
    amounts: Shape,
    modes: tuple[str, ...],
    history: tuple[int, int, Shape] | None,
) -> Launch | None:
    """None where the portable path serves. `history` is a length, an axis and strides."""
    from voxtile.padding.pad_kernel import pad_tiles  # imports Triton

    length, joined, history_strides = history or (0, -1, (0,) * len(shape))
    layout = pad_layout(shape, strides, amounts, modes, length, joined)
    if 0 in layout.shape or 0 in shape or dtype.itemsize not in WORDS:
        return None
    sources = [
        Source(layout.axes[a].simplified(), strides[a], history_strides[a], a == joined)
        for a in layout.order
    ]
    return _bound(pad_tiles, layout, plan_launch(sources, dtype.itemsize, aligned, length, False))


@lru_cache(maxsize=1024)
def fold_launch(
    shape: Shape,
    strides: Shape,
    dtype: torch.dtype,
    aligned: bool,
    amounts: Shape,
    modes: tuple[str, ...],
) -> Launch | None:
    from voxtile.padding.fold_kernel import fold_tiles

    layout = fold_layout(shape, strides, amounts, modes)
    if 0 in layout.shape or 0 in shape or dtype not in COMMON:
        return None
    sources = [Source(layout.axes[a].simplified(), strides[a]) for a in layout.order]
    # One thread adds all copies of a corner. Past this, the portable path's halving is quicker.
    copies = math.prod(max(source.axis.borders[:2]) for source in sources)
    if copies > MOST_COPIES + (math.prod(shape) >> 16):
        return None
    return _bound(fold_tiles, layout, plan_launch(sources, dtype.itemsize, aligned, 0, True))
