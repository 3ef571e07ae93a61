"""Finish the split sums of weights' and a bias's gradients, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from voxtile import tiles
from voxtile.runtime.indexing import ceil_div
from voxtile.runtime.launch import Kernel

TILE = 2048  # partial sums that a program adds at a time

Sum = tuple[Tensor | None, Tensor | None]  # [parts, height, width], and its result


@triton.jit
def _add(
    partials: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    element: tl.tensor,
    TURNED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    if out is not None:
        real = element < height * width
        total = tiles.sum_parts(partials, 0, parts, element, real, height * width, STEP)
        place = element % width * height + element // width if TURNED else element
        tl.store(out + place, total, real)


@Kernel
def add_parts(
    first_parts: tl.tensor,
    first: tl.tensor,
    second_parts: tl.tensor,
    second: tl.tensor,
    bias_parts: tl.tensor,
    bias: tl.tensor,
    parts: tl.int32,
    height: tl.int64,
    first_width: tl.int32,
    second_width: tl.int32,
    TURNED: tl.constexpr,
    STEP: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    which, start = tl.program_id(0) % 3, (tl.program_id(0) // 3).to(tl.int64) * ELEMENTS
    element = start + tl.arange(0, ELEMENTS)
    if (which == 0) & (start < height * first_width):
        _add(first_parts, first, parts, height, first_width, element, TURNED[0], STEP)
    if (which == 1) & (start < height * second_width):
        _add(second_parts, second, parts, height, second_width, element, TURNED[1], STEP)
    if (which == 2) & (start < height):
        _add(bias_parts, bias, parts, height, 1, element, False, STEP)


def finish_sums(
    first: tuple[Tensor, Tensor], second: Sum, bias: Sum, turned: tuple[bool, bool]
) -> None:
    """A weight's gradient lies as [height, width] or, if `turned`, as its transpose."""
    parts, height, width = first[0].shape
    widths = width, 0 if second[0] is None else second[0].shape[2]
    size = height * max(widths)
    # A small result took many parts to fill the chip.
    step = 256 if size < 2**13 else 64 if size < 2**15 else 8
    arguments = *first, *second, *bias, parts, height, *widths
    programs = 3 * ceil_div(size, TILE // step)
    add_parts(programs, *arguments, TURNED=turned, STEP=step, ELEMENTS=TILE // step)
