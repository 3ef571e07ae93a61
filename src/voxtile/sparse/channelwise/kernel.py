"""The kernel of `reduce_taps`.

Rows keep their order, so neighbours that several of them read stay in the cache. Each row walks
the set bits of its own mask, and so spends nothing on empty taps.
"""

from functools import cache

import triton.language as tl
from torch import Tensor

from voxtile import tiles
from voxtile.epilogue import Epilogue
from voxtile.runtime.indexing import VECTOR_BYTES, ceil_div, power_of_two
from voxtile.runtime.launch import Kernel, Variant
from voxtile.sparse.channelwise.reduction import Terms
from voxtile.sparse.rulebook.tiled import TiledTable
from voxtile.sparse.scanning import count_bits
from voxtile.sparse.segments import Reduction


@Kernel
def reduce_neighbours(
    rows: tl.tensor,
    out: tl.tensor,
    neighbours: tl.tensor,
    masks: tl.tensor,
    capacity: tl.int32,
    by_tap: tl.tensor,
    by_pair: tl.tensor,
    of_targets: tl.tensor,
    of_sources: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    eps: tl.float32,
    RELU: tl.constexpr,
    REDUCTION: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    COLUMN_BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // COLUMN_BLOCKS * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.program_id(0) % COLUMN_BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    column, real = columns[None, :], tiles.within(columns, WIDTH, COLUMNS)
    used, place = row < capacity, row * WIDTH + column
    if of_targets is not None:
        own = tl.load(of_targets + place, used & real[None, :]).to(tl.float32)

    NEUTRAL: tl.constexpr = float("-inf") if REDUCTION == "max" else 0.0
    total = tl.full((ROWS, COLUMNS), NEUTRAL, tl.float32)
    count = tl.zeros((ROWS, 1), tl.int32)
    for word in range((TAPS + 31) // 32):
        mask = tl.load(masks + row + capacity.to(tl.int64) * word, used, other=0)
        count += count_bits(mask)
        for _ in range(0, tl.max(count_bits(mask)), UNROLL):
            for _ahead in tl.static_range(UNROLL):
                tap = word * 32 + count_bits(~mask & mask - 1)
                source = tl.load(neighbours + row * TAPS + tap, mask != 0, other=-1)
                mask &= mask - 1
                live, offsets = (source >= 0) & real[None, :], source.to(tl.int64) * WIDTH + column
                value = tl.load(rows + offsets, live, other=NEUTRAL).to(tl.float32)
                if by_tap is not None:
                    value *= tl.load(by_tap + tap * WIDTH + column, live, other=0).to(tl.float32)
                if by_pair is not None:
                    value *= tl.load(by_pair + row * TAPS + tap, source >= 0, other=0)
                if of_targets is not None:
                    rival = tl.load(of_sources + offsets, live).to(tl.float32)
                    value = tl.where(tiles.ties(own, rival), value, 0)
                total = tiles.maximum(total, value) if REDUCTION == "max" else total + value
    if REDUCTION == "max":
        total = tl.where(count > 0, total, 0)
    if REDUCTION == "mean":
        total /= tl.maximum(count, 1).to(tl.float32)
    total = tiles.finish(total, columns, real, bias, scale, shift, mean, variance, eps)
    tiles.store_finished(out, total, place, used & real[None, :], residual, RELU)


@cache
def _plan(width: int, size: int, taps: int, reduction: str, relu: bool) -> tuple[Variant, int, int]:
    """The kernel, its rows for each program, and its programs for each block of rows."""
    vector = VECTOR_BYTES // size
    columns = min(power_of_two(width), 32 * vector)
    rows = 64 // max(columns // vector, 2)
    variant = reduce_neighbours.bind(
        RELU=relu,
        REDUCTION=reduction,
        TAPS=taps,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        UNROLL=min(2, taps),
        num_warps=2,
    )
    return variant, rows, ceil_div(width, columns)


def launch(
    rows: Tensor, table: TiledTable, reduction: Reduction, terms: Terms, epilogue: Epilogue
) -> Tensor:
    width, capacity = rows.shape[1], table.capacity
    variant, tile_rows, blocks = _plan(width, rows.itemsize, table.taps, reduction, epilogue.relu)
    out = rows.new_empty(capacity, width)
    variant.launch(
        ceil_div(capacity, tile_rows) * blocks,
        (rows, out, table.neighbours, table.masks, capacity, *terms, *epilogue.arguments()),
    )
    return out
