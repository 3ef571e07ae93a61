"""Kernels that reduce groups of rows, each in order, and give the rows their gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from voxtile import tiles
from voxtile.dtypes import widened
from voxtile.runtime.indexing import VECTOR_BYTES, ceil_div, power_of_two
from voxtile.runtime.launch import Kernel
from voxtile.sparse.segments import Reduction, Segments

UNROLL = tl.constexpr(4)  # rows whose loads are in flight together
THREADS = 64
PARTS, PART_COLUMNS = tl.constexpr(256), 16  # that a program joins at a time
SPREAD = 2048  # elements for each program


@triton.jit
def _store(out: tl.tensor, total: tl.tensor, mask: tl.tensor) -> None:
    if out.dtype.element_ty != tl.float64:  # PyTorch rounds float64 to half by way of float32
        total = total.to(tl.float32)
    tl.store(out, total, mask)


@triton.jit
def _share(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Exactly rounded, as on the CPU."""
    total, count = tl.broadcast(total, tl.maximum(count, 1).to(total.dtype))
    return total / count if total.dtype == tl.float64 else tl.div_rn(total, count)


@Kernel
def reduce_segments(
    values: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    largest: tl.tensor,
    out: tl.tensor,
    pieces: tl.int32,
    parts: tl.int32,
    REDUCTION: tl.constexpr,
    DOUBLE: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each row of `out` is a piece: one of the `parts` of a group.

    With `largest`, a value counts as 1 where it ties with its group's, and otherwise as 0.
    """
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
    if largest is not None:
        rival = tl.load(largest + (piece // parts).to(tl.int64) * WIDTH + columns, used & real)

    NEUTRAL: tl.constexpr = float("-inf") if REDUCTION == "max" else 0.0
    total = tl.full((PIECES, COLUMNS), NEUTRAL, WIDE)
    for step in range(0, tl.max(length), UNROLL):
        for ahead in tl.static_range(UNROLL):
            place, live = first + start + (step + ahead), step + ahead < length
            row = tl.load(order + place, live, other=0).to(tl.int64)
            value = tl.load(values + row * WIDTH + columns, live & real, other=NEUTRAL).to(WIDE)
            if weights is not None:
                value *= tl.load(weights + place, live, other=0).to(WIDE)
            if largest is not None:
                value = (live & tiles.ties(value, rival.to(WIDE))).to(WIDE)
            total = tiles.maximum(total, value) if REDUCTION == "max" else total + value
    if REDUCTION == "mean":
        total = _share(total, length)
    _store(out + piece.to(tl.int64) * WIDTH + columns, tl.where(length > 0, total, 0), used & real)


@Kernel
def join_parts(
    pieces: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    parts: tl.int32,
    REDUCTION: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    COLUMN_BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    NEUTRAL: tl.constexpr = float("-inf") if REDUCTION == "max" else 0.0
    group = (tl.program_id(0) // COLUMN_BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % COLUMN_BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    real = tiles.within(columns, WIDTH, COLUMNS)
    totals = tl.full((PARTS, COLUMNS), NEUTRAL, pieces.dtype.element_ty)
    for first in range(0, parts, PARTS):
        part = (first + tl.arange(0, PARTS))[:, None]
        place = (group * parts + part) * WIDTH + columns[None, :]
        values = tl.load(pieces + place, (part < parts) & real[None, :], other=NEUTRAL)
        totals = tiles.maximum(totals, values) if REDUCTION == "max" else totals + values
    if REDUCTION == "max":
        has_nan = tl.max((totals != totals).to(tl.int32), 0) > 0  # which `tl.max` passes over
        total = tl.where(has_nan, float("nan"), tl.max(totals, 0))
    else:
        total = tl.sum(totals, 0)
    if REDUCTION == "mean":
        total = _share(total, tl.load(offsets + group + 1) - tl.load(offsets + group))
    _store(out + group * WIDTH + columns, total, real)


@Kernel
def spread_shares(
    grad: tl.tensor,
    owners: tl.tensor,
    offsets: tl.tensor,
    values: tl.tensor,
    largest: tl.tensor,
    tied: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row's gradient is its group's, shared among the rows in `offsets` or those that `tied`."""
    COLUMN_BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    WIDE: tl.constexpr = tl.float64 if grad.dtype.element_ty == tl.float64 else tl.float32
    row = (tl.program_id(0) // COLUMN_BLOCKS * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) % COLUMN_BLOCKS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    real = tiles.within(columns, WIDTH, COLUMNS)
    owner = tl.load(owners + row, row < rows, other=-1).to(tl.int64)
    live, place = (owner >= 0) & real, owner * WIDTH + columns
    share = tl.load(grad + place, live, other=0).to(WIDE)
    if offsets is not None:
        first = tl.load(offsets + owner, owner >= 0, other=0)
        share = _share(share, tl.load(offsets + owner + 1, owner >= 0, other=0) - first)
    if tied is not None:
        value = tl.load(values + row * WIDTH + columns, live).to(WIDE)
        is_tied = live & tiles.ties(value, tl.load(largest + place, live).to(WIDE))
        share = tl.where(is_tied, _share(share, tl.load(tied + place, live, other=1)), 0)
    tl.store(out + row * WIDTH + columns, share, (row < rows) & real)


@Kernel
def index_sorted(
    given: tl.tensor,
    step: tl.int32,
    rows: tl.int32,
    groups: tl.int32,
    owners: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Each lane serves one row, and searches for the start of one group."""
    lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(order + lane, lane, lane < rows)
    tl.store(owners + lane, tl.load(given + lane * step, lane < rows), lane < rows)
    low, high = tl.zeros_like(lane), tl.where(lane <= groups, rows, 0).to(tl.int64)
    while tl.max(high - low) > 0:
        middle = (low + high) // 2
        is_before = tl.load(given + middle * step, low < high, other=groups) < lane
        low, high = (
            tl.where(is_before & (low < high), middle + 1, low),
            tl.where(is_before, high, middle),
        )
    tl.store(offsets + lane, low, lane <= groups)


_INDEX = index_sorted.bind(BLOCK=THREADS)


def sorted_segments(given: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of `Segments`, for owners that are in order."""
    rows, new = given.shape[0], given.new_empty
    fields = new(rows), new(rows, dtype=torch.int64), new(groups + 1, dtype=torch.int64)
    programs = ceil_div(max(rows, groups + 1), THREADS)
    _INDEX.launch(programs, (given, given.stride(0), rows, groups, *fields))
    return fields


def launch(
    values: Tensor,
    order: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    out: Tensor,
    reduction: Reduction,
    wide: torch.dtype,
    parts: int,
    largest: Tensor | None = None,
) -> None:
    pieces, width = out.shape
    vector = VECTOR_BYTES // values.itemsize
    columns = min(power_of_two(width), 32 * vector)
    tile_pieces = THREADS // max(columns // vector, 1)
    reduce_segments(
        ceil_div(pieces, tile_pieces) * ceil_div(width, columns),
        *(values, order, offsets, weights, largest, out, pieces, parts),
        REDUCTION=reduction,
        DOUBLE=wide == torch.float64,
        WIDTH=width,
        PIECES=tile_pieces,
        COLUMNS=columns,
        num_warps=THREADS // 32,
    )


def joined(pieces: Tensor, offsets: Tensor, reduction: Reduction, dtype: torch.dtype) -> Tensor:
    """One row for each group, from its parts' rows in `pieces`."""
    groups, width = offsets.shape[0] - 1, pieces.shape[1]
    out, blocks = pieces.new_empty(groups, width, dtype=dtype), ceil_div(width, PART_COLUMNS)
    arguments = pieces, offsets, out, pieces.shape[0] // groups
    join_parts(groups * blocks, *arguments, REDUCTION=reduction, WIDTH=width, COLUMNS=PART_COLUMNS)
    return out


def gradient(
    grad: Tensor, segments: Segments, reduction: Reduction, parts: int, saved: tuple[Tensor, ...]
) -> Tensor:
    """That of the rows. `saved` is the rows and their groups' maxima, if it is a maximum."""
    (owners, order, offsets), (groups, width) = segments, grad.shape
    values = largest = tied = None
    if reduction == "max":
        values, largest = (each.contiguous() for each in saved)
        tied = grad.new_empty(groups * parts, width, dtype=widened(grad.dtype))
        launch(values, order, offsets, None, tied, "sum", tied.dtype, parts, largest)
        tied = joined(tied, offsets, "sum", tied.dtype) if parts > 1 else tied
    rows, columns = owners.shape[0], min(power_of_two(width), SPREAD)
    out, tile_rows = grad.new_empty(rows, width), min(SPREAD // columns, 256)
    spread_shares(
        ceil_div(rows, tile_rows) * ceil_div(width, columns),
        *(grad.contiguous(), owners, offsets if reduction == "mean" else None),
        *(values, largest, tied, out, rows),
        WIDTH=width,
        ROWS=tile_rows,
        COLUMNS=columns,
    )
    return out
