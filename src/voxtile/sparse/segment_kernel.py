"""The kernel that reduces groups of rows, each in order."""

import torch
import triton.language as tl
from torch import Tensor

from voxtile import tiles
from voxtile.runtime.indexing import VECTOR_BYTES, ceil_div, power_of_two
from voxtile.runtime.launch import Kernel
from voxtile.sparse.segments import Reduction

UNROLL = tl.constexpr(4)  # rows whose loads are in flight together
THREADS = 64


@Kernel
def reduce_segments(
    values: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    pieces: tl.int32,
    parts: tl.int32,
    REDUCTION: tl.constexpr,
    DOUBLE: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each row of `out` is a piece: one of the `parts` of a group."""
    COLUMN_BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    WIDE: tl.constexpr = tl.float64 if DOUBLE else tl.float32
    piece = (tl.program_id(0) // COLUMN_BLOCKS * PIECES + tl.arange(0, PIECES))[:, None]
    columns = (tl.program_id(0) % COLUMN_BLOCKS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    used, real = piece < pieces, tiles.within(columns, WIDTH, COLUMNS)
    first = tl.load(offsets + piece // parts, used, other=0)
    count = tl.load(offsets + piece // parts + 1, used, other=0) - first
    start = count * (piece % parts) // parts
    length = (count * (piece % parts + 1) // parts - start).to(tl.int32)
    if REDUCTION == "max":
        length = tl.where(count > 0, tl.maximum(length, 1), 0)

    NEUTRAL: tl.constexpr = float("-inf") if REDUCTION == "max" else 0.0
    total = tl.full((PIECES, COLUMNS), NEUTRAL, WIDE)
    for step in range(0, tl.max(length), UNROLL):
        for ahead in tl.static_range(UNROLL):
            place, live = first + start + (step + ahead), step + ahead < length
            row = tl.load(order + place, live, other=0).to(tl.int64)
            value = tl.load(values + row * WIDTH + columns, live & real, other=NEUTRAL).to(WIDE)
            if weights is not None:
                value *= tl.load(weights + place, live, other=0).to(WIDE)
            total = tiles.maximum(total, value) if REDUCTION == "max" else total + value
    if REDUCTION == "mean":
        total /= tl.maximum(length, 1).to(WIDE)
    total = tl.where(length > 0, total, 0)
    if out.dtype.element_ty != tl.float64:  # PyTorch rounds float64 to half by way of float32
        total = total.to(tl.float32)
    tl.store(out + piece.to(tl.int64) * WIDTH + columns, total, used & real)


def launch(
    values: Tensor,
    order: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    out: Tensor,
    reduction: Reduction,
    wide: torch.dtype,
    parts: int,
) -> None:
    pieces, width = out.shape
    vector = VECTOR_BYTES // values.itemsize
    columns = min(power_of_two(width), 32 * vector)
    tile_pieces = THREADS // max(columns // vector, 1)
    reduce_segments(
        ceil_div(pieces, tile_pieces) * ceil_div(width, columns),
        *(values, order, offsets, weights, out, pieces, parts),
        REDUCTION=reduction,
        DOUBLE=wide == torch.float64,
        WIDTH=width,
        PIECES=tile_pieces,
        COLUMNS=columns,
        num_warps=THREADS // 32,
    )
