"""Depthwise convolution, which has no product for tensor cores and is bound by instructions.

A wide row takes a whole warp, which then needs no masks. Narrow rows share a warp, and its taps
and weights, by way of the sorted tiles.
"""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from voxtile import tiles
from voxtile.epilogue import Epilogue
from voxtile.runtime.indexing import VECTOR_BYTES, ceil_div, power_of_two
from voxtile.runtime.launch import Kernel, Variant
from voxtile.sparse.rulebook.tiled import TILE_ROWS, TiledTable
from voxtile.sparse.scanning import count_bits

WARP_BYTES = 32 * VECTOR_BYTES
UNROLL = tl.constexpr(4)  # taps whose loads are in flight together
WIDE_ROWS, WIDE_UNROLL = 3, 4  # the best of 16 pairs on three scenes, at 256 channels
TURNED = tl.constexpr(256)  # weights for each program


@Kernel
def turn_weight(
    weight: tl.tensor,
    by_tap: tl.tensor,
    MIRROR: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """[C, taps] to [taps, C]. PyTorch's copy takes a microsecond more, and another to mirror."""
    place = tl.program_id(0) * TURNED + tl.arange(0, TURNED)
    tap, real = TAPS - 1 - place // WIDTH if MIRROR else place // WIDTH, place < TAPS * WIDTH
    tl.store(by_tap + place, tl.load(weight + place % WIDTH * TAPS + tap, real), real)


@triton.jit
def _term(
    rows: tl.tensor,
    by_tap: tl.tensor,
    source: tl.tensor,
    tap: tl.tensor,
    WIDTH: tl.constexpr,
    mask: tl.tensor = None,
    real: tl.tensor = None,
) -> tl.tensor:
    """`rows` and `by_tap` point at this program's columns."""
    weights = tl.load(by_tap + tap * WIDTH, real)
    values = tl.load(rows + source.to(tl.int64) * WIDTH, mask, None if mask is None else 0)
    return values.to(tl.float32) * weights.to(tl.float32)


@triton.jit
def _live_taps(
    sources: tl.tensor, first: tl.tensor, TAPS: tl.constexpr, SKIPPED: tl.constexpr
) -> tl.tensor:
    """The mask of 32 taps of one row. Reading it from the table also brings that into the cache."""
    tap = first + tl.arange(0, 32)
    live = (tl.load(sources + tap, tap < TAPS, other=-1) >= 0) & (tap != SKIPPED)
    return tl.sum(live.to(tl.int32) << tl.arange(0, 32))


@triton.jit
def _add_taps(
    total: tl.tensor,
    operands: tl.tuple,
    sources: tl.tensor,
    first: tl.tensor,
    left: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Take the lowest COUNT taps out of the mask `left`."""
    for _ in tl.static_range(COUNT):
        tap, left = first + count_bits(~left & left - 1), left & left - 1
        total += _term(*operands, tl.load(sources + tap), tap, WIDTH)
    return total, left


@Kernel
def weigh_wide_rows(
    rows: tl.tensor,
    by_tap: tl.tensor,
    out: tl.tensor,
    neighbours: tl.tensor,
    capacity: tl.int32,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    eps: tl.float32,
    IDENTITY_TAP: tl.constexpr,
    ROWS: tl.constexpr,
    MOST: tl.constexpr,
    RELU: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """ROWS start their loads together, then finish in turn, up to MOST taps at a time."""
    columns = tl.program_id(0) % (WIDTH // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    operands = rows + columns[None, :], by_tap + columns[None, :]
    started = ()  # type: tl.tuple
    for turn in tl.static_range(ROWS):
        row = tl.minimum(tl.program_id(0) // (WIDTH // COLUMNS) * ROWS + turn, capacity - 1)
        if IDENTITY_TAP >= 0:  # this load need not wait for the table
            total = _term(*operands, row, IDENTITY_TAP, WIDTH)
        else:
            total = tl.zeros((1, COLUMNS), tl.float32)
        left = _live_taps(neighbours + row.to(tl.int64) * TAPS, 0, TAPS, IDENTITY_TAP)
        started += ((row, total, left),)
    for turn in tl.static_range(ROWS):
        row, total, left = started[turn]
        sources = neighbours + row.to(tl.int64) * TAPS
        for first in range(0, TAPS, 32):
            if TAPS > 32:
                left = _live_taps(sources, first, TAPS, IDENTITY_TAP)
            count = count_bits(left)
            for _ in range(count // MOST):
                total, left = _add_taps(total, operands, sources, first, left, MOST, WIDTH)
            for rest in tl.static_range(1, MOST):
                if count % MOST == rest:
                    total, left = _add_taps(total, operands, sources, first, left, rest, WIDTH)
        offsets = row.to(tl.int64) * WIDTH + columns[None, :]
        total = tiles.finish(total, columns, None, bias, scale, shift, mean, variance, eps)
        tiles.store_finished(out, total, offsets, None, residual, RELU)


@Kernel
def weigh_tiles(
    rows: tl.tensor,
    by_tap: tl.tensor,
    out: tl.tensor,
    schedule: tl.tensor,
    tile_taps: tl.tensor,
    tile_sources: tl.tensor,
    tile_targets: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    eps: tl.float32,
    TILE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    RELU: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    COLUMN_BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    part = tl.program_id(0) // COLUMN_BLOCKS
    place, lane = part // (TILE_ROWS // ROWS), part * ROWS % TILE_ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % COLUMN_BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    real = tiles.within(columns, WIDTH, COLUMNS)
    operands = rows + columns[None, :], by_tap + columns[None, :]
    tile, length = tl.load(schedule + 2 * place).to(tl.int64), tl.load(schedule + 2 * place + 1)
    tile_taps += tile * TAPS
    tile_sources += tile * TAPS * TILE_ROWS
    targets = tl.load(tile_targets + tile * TILE_ROWS + lane)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, length, UNROLL):
        for ahead in tl.static_range(UNROLL):
            slot = first + ahead
            tap = tl.load(tile_taps + slot, slot < length, other=0)
            source = tl.load(
                tile_sources + slot * TILE_ROWS + lane[:, None], slot < length, other=-1
            )
            mask = (source >= 0) & real[None, :]
            total += _term(*operands, source, tap, WIDTH, mask, real[None, :])
    total = tiles.finish(total, columns, real, bias, scale, shift, mean, variance, eps)
    tiles.store_rows(out, total, targets, columns, real, residual, RELU, WIDTH)


def is_wide(rows: Tensor) -> bool:
    return rows.shape[1] * rows.itemsize % WARP_BYTES == 0


@cache
def _wide_plan(size: int, identity_tap: int | None, **shared: int) -> tuple[Variant, int]:
    """The kernel, and its programs for each set of rows."""
    columns, identity = WARP_BYTES // size, -1 if identity_tap is None else identity_tap
    variant = weigh_wide_rows.bind(
        IDENTITY_TAP=identity,
        ROWS=WIDE_ROWS,
        MOST=WIDE_UNROLL,
        **shared,
        COLUMNS=columns,
        num_warps=1,
    )
    return variant, shared["WIDTH"] // columns


@cache
def _tiled_plan(size: int, **shared: int) -> tuple[Variant, int]:
    """The kernel, and its programs for each tile."""
    width, vector = shared["WIDTH"], VECTOR_BYTES // size
    columns = min(power_of_two(width), 8 * vector)
    if 0 < width % columns <= columns // 2 < width // 2:  # half blocks waste less
        columns //= 2
    rows = min(max(128 * vector // columns, 32), TILE_ROWS // 2)
    variant = weigh_tiles.bind(TILE_ROWS=TILE_ROWS, ROWS=rows, **shared, COLUMNS=columns)
    return variant, TILE_ROWS // rows * ceil_div(width, columns)


def weigh(
    rows: Tensor, table: TiledTable, mirror: bool, weight: Tensor, epilogue: Epilogue
) -> Tensor:
    """`weight` is a contiguous [C, taps]."""
    rows, (width, taps), capacity = rows.contiguous(), weight.shape, table.capacity
    by_tap, programs = weight.new_empty(taps, width), ceil_div(taps * width, TURNED.value)
    turn_weight(programs, weight, by_tap, MIRROR=mirror, TAPS=taps, WIDTH=width, num_warps=8)
    shared = {"RELU": epilogue.relu, "TAPS": taps, "WIDTH": width}
    out, parts = rows.new_empty(capacity, width), epilogue.arguments()
    if is_wide(rows):
        variant, blocks = _wide_plan(rows.itemsize, table.identity_tap, **shared)
        programs = ceil_div(capacity, WIDE_ROWS) * blocks
        variant.launch(programs, (rows, by_tap, out, table.neighbours, capacity, *parts))
    else:
        variant, blocks = _tiled_plan(rows.itemsize, **shared)
        programs = ceil_div(capacity, TILE_ROWS) * blocks
        variant.launch(programs, (rows, by_tap, out, *table.tiles, *parts))
    return out
