"""ReLU and its gradient as one elementwise kernel over tensors that each have their own strides."""

import math
from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from voxtile.runtime.indexing import (
    INT32_LIMIT,
    VECTOR_BYTES,
    StridedAxis,
    ceil_div,
    divisor,
    merged_axes,
)
from voxtile.runtime.launch import Kernel, Variant
from voxtile.tiles import offset_at, relu, relu_gradient, unravel

TILE_BYTES = 4096


@triton.jit
def _apply(
    out: tl.tensor, x: tl.tensor, grad: tl.tensor, offsets: tl.tuple, mask: tl.tensor
) -> None:
    values = tl.load(x + offsets[1], mask)
    if grad is None:
        values = relu(values)
    else:
        values = relu_gradient(tl.load(grad + offsets[2], mask), values)
    tl.store(out + offsets[0], values, mask)


@triton.jit
def _offsets(
    indices: tl.tuple, axes: tl.tuple, TENSOR: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    return offset_at(indices, axes, TENSOR).to(tl.int64)[:, None] * RUN + tl.arange(0, RUN)[None, :]


@Kernel
def relu_tiles(
    out: tl.tensor,
    x: tl.tensor,
    grad: tl.tensor,
    count: tl.int64,
    axes: tl.tuple,
    AXES: tl.constexpr,
    RUN: tl.constexpr,
    TILE: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    """With no AXES, all tensors are dense and alike. Otherwise an element is RUN adjacent ones."""
    first = tl.program_id(0).to(tl.int64) * TILE
    element = first + tl.arange(0, TILE)
    if AXES > 0:
        indices = unravel(element.to(tl.int64 if LONG else tl.int32), axes, 0, AXES)
        offsets = (
            _offsets(indices, axes, 0, RUN),
            _offsets(indices, axes, 1, RUN),
            _offsets(indices, axes, 2, RUN),
        )
        _apply(out, x, grad, offsets, (element < count)[:, None])
    elif first + TILE <= count:  # a mask would split the wide loads
        _apply(out, x, grad, (element, element, element), None)
    else:
        _apply(out, x, grad, (element, element, element), element < count)


@lru_cache(maxsize=1024)
def _plan(
    shape: tuple[int, ...], strides: tuple[tuple[int, ...], ...], itemsize: int, aligned: bool
) -> tuple[int, int, Variant]:
    merged, count, run = merged_axes(shape, strides), math.prod(shape), 1
    if merged and merged[0][1:] == [1, 1, 1]:
        outer = [step for axis in merged[1:] for step in axis[1:]]
        wide = VECTOR_BYTES // itemsize
        if not outer:
            merged = []
        elif aligned and math.gcd(wide, merged[0][0], *outer) == wide:
            run, count = wide, count // wide
            merged[0][0] //= run
            for axis in merged[1:]:
                axis[1:] = [step // run for step in axis[1:]]
    reach = sum(size * max(steps) for size, *steps in merged)
    long = bool(merged) and max(count, reach) >= INT32_LIMIT
    axes = tuple(StridedAxis(divisor(size, long), tuple(steps)) for size, *steps in merged)
    tile = TILE_BYTES // itemsize // run
    variant = relu_tiles.bind(axes or 0, AXES=len(axes), RUN=run, TILE=tile, LONG=long)
    return ceil_div(count, tile), count, variant


def launch(out: Tensor, x: Tensor, grad: Tensor | None) -> None:
    """Write relu(x) to `out` or, given `grad`, the gradient at the ReLU's result `x`."""
    third = x if grad is None else grad
    aligned = (out.data_ptr() | x.data_ptr() | third.data_ptr()) % VECTOR_BYTES == 0
    strides = out.stride(), x.stride(), third.stride()
    programs, count, variant = _plan(x.shape, strides, x.dtype.itemsize, aligned)
    variant.launch(programs, (out, x, grad, count))
