"""Kernels of batch normalisation. Sums have a fixed order, so results repeat bit for bit."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from voxtile import tiles
from voxtile.runtime.indexing import ceil_div, power_of_two
from voxtile.runtime.launch import Kernel, Variant

TILE_BYTES, WARPS, STAGES = 4096, 4, 4
LEAST_TILES = 8  # that a program sums, to repay its last reduction
MOST_COLUMNS = 256
MOST_PARTS = tl.constexpr(512)  # programs that share the rows of a column
MERGED_COLUMNS = 4


@triton.jit
def _part(WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's place among those that share its columns, their number, and the columns."""
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    columns = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    real = tiles.within(columns, WIDTH, COLUMNS)
    return tl.program_id(0) // BLOCKS, tl.num_programs(0) // BLOCKS, columns, real


@triton.jit
def _tile(
    tile: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    row = (tile * ROWS + tl.arange(0, ROWS))[:, None]
    return row.to(tl.int64) * WIDTH + columns[None, :], (row < count) & real[None, :]


@triton.jit
def _merged(counts: tl.tensor, means: tl.tensor, squares: tl.tensor) -> tl.tuple:
    """Chan's rule for the count, mean and squared deviations of groups along the first axis."""
    count = tl.sum(counts, 0)
    # Measured from a rough mean, one that is far from zero loses no digits.
    rough = tl.sum(counts * means, 0) / count
    apart = means - rough[None, :]
    centre = tl.sum(counts * apart, 0) / count
    apart -= centre[None, :]
    return count, rough + centre, tl.sum(squares + counts * apart * apart, 0)


@Kernel
def measure_columns(
    rows: tl.tensor,
    count: tl.int32,
    moments: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Welford's method in every lane. `moments` is [parts, 3, WIDTH]."""
    part, parts, columns, real = _part(WIDTH, COLUMNS)
    means = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares, steps = means, tl.zeros((), tl.float32)
    for tile in tl.range(part, tl.cdiv(count, ROWS), parts, num_stages=STAGES):
        offsets, mask = _tile(tile, count, columns, real, WIDTH, ROWS)
        values = tl.load(rows + offsets, mask).to(tl.float32)
        steps += 1
        apart = tl.where(mask, values - means, 0)
        moved = apart * (1 / steps)
        means += moved
        squares += apart * (apart - moved)
    last_row = (part + (steps.to(tl.int32) - 1) * parts) * ROWS + tl.arange(0, ROWS)
    counts = tl.where(last_row < count, steps, steps - 1)[:, None]
    merged = _merged(counts, means, squares)
    for kind in tl.static_range(3):
        tl.store(moments + (part * 3 + kind) * WIDTH + columns, merged[kind], real)


@triton.jit
def _blend(running: tl.tensor, batch: tl.tensor, real: tl.tensor, momentum: tl.tensor) -> None:
    blended = (1 - momentum) * tl.load(running, real).to(tl.float32) + momentum * batch
    tl.store(running, blended.to(running.dtype.element_ty), real)


@Kernel
def merge_moments(
    moments: tl.tensor,
    parts: tl.int32,
    statistics: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    batches: tl.tensor,
    momentum: tl.float32,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    _, _, columns, real = _part(WIDTH, COLUMNS)
    part = tl.arange(0, MOST_PARTS)[:, None]
    own, mask = moments + part * 3 * WIDTH + columns[None, :], (part < parts) & real[None, :]
    count, centre, squares = _merged(
        tl.where(real[None, :], tl.load(own, mask, other=0), 1),
        tl.load(own + WIDTH, mask, other=0),
        tl.load(own + 2 * WIDTH, mask, other=0),
    )
    tl.store(statistics + columns, centre, real)
    tl.store(statistics + WIDTH + columns, squares / count, real)
    if running_mean is not None:
        _blend(running_mean + columns, centre, real, momentum)
    if running_variance is not None:
        _blend(running_variance + columns, squares / (count - 1), real, momentum)
    if batches is not None:
        tl.store(batches, tl.load(batches) + 1, tl.program_id(0) == 0)


@Kernel
def finish_rows(
    rows: tl.tensor,
    count: tl.int32,
    scale: tl.tensor,
    shift: tl.tensor,
    statistics: tl.tensor,
    eps: tl.float32,
    residual: tl.tensor,
    out: tl.tensor,
    RELU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile, _, columns, real = _part(WIDTH, COLUMNS)
    offsets, mask = _tile(tile, count, columns, real, WIDTH, ROWS)
    values, variance = tl.load(rows + offsets, mask).to(tl.float32), statistics + WIDTH
    values = tiles.finish(values, columns, real, None, scale, shift, statistics, variance, eps)
    tiles.store_finished(out, values, offsets, mask, residual, RELU)


@Kernel
def normalise_back(
    grad: tl.tensor,
    count: tl.int32,
    rows: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    statistics: tl.tensor,
    activated: tl.tensor,
    eps: tl.float32,
    sums: tl.tensor,
    grad_rows: tl.tensor,
    grad_residual: tl.tensor,
    RELU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Without `grad_rows`, write each part's sums for the shift and the scale. With it, read them.

    Without a residual the ReLU's input is computed again, which saves reading `activated`.
    """
    part, parts, columns, real = _part(WIDTH, COLUMNS)
    for_shift = tl.zeros((ROWS, COLUMNS), tl.float32)
    for_scale, variance = for_shift, statistics + WIDTH
    for tile in tl.range(part, tl.cdiv(count, ROWS), parts, num_stages=STAGES):
        offsets, mask = _tile(tile, count, columns, real, WIDTH, ROWS)
        passed = tl.load(grad + offsets, mask, other=0).to(tl.float32)
        values = tl.load(rows + offsets, mask, other=0).to(tl.float32)
        standard = tiles.finish(values, columns, real, None, None, None, statistics, variance, eps)
        if activated is not None:
            passed = tiles.relu_gradient(passed, tl.load(activated + offsets, mask))
        elif RELU:
            result = tiles.finish(standard, columns, real, None, scale, shift, None, None, eps)
            passed = tiles.relu_gradient(passed, result.to(rows.dtype.element_ty))
        if grad_rows is None:
            for_shift += passed
            for_scale += passed * standard
        else:
            if grad_residual is not None:
                tiles.store_finished(grad_residual, passed, offsets, mask, None, False)
            passed -= (tl.load(sums + columns, real) * (1 / count))[None, :]
            passed -= standard * (tl.load(sums + WIDTH + columns, real) * (1 / count))[None, :]
            passed = tiles.finish(passed, columns, real, None, scale, None, None, variance, eps)
            tiles.store_finished(grad_rows, passed, offsets, mask, None, False)
    if grad_rows is None:
        tl.store(sums + part * 2 * WIDTH + columns, tl.sum(for_shift, 0), real)
        tl.store(sums + (part * 2 + 1) * WIDTH + columns, tl.sum(for_scale, 0), real)


@Kernel
def sum_columns(
    rows: tl.tensor,
    count: tl.int32,
    sums: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`sums` is [parts, WIDTH]."""
    part, parts, columns, real = _part(WIDTH, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in tl.range(part, tl.cdiv(count, ROWS), parts, num_stages=STAGES):
        offsets, mask = _tile(tile, count, columns, real, WIDTH, ROWS)
        total += tl.load(rows + offsets, mask, other=0).to(tl.float32)
    tl.store(sums + part * WIDTH + columns, tl.sum(total, 0), real)


class _Plan(NamedTuple):
    rows: int  # of a tile
    blocks: int  # tiles across
    measure: Variant
    merge: Variant
    finish: Variant
    sum_back: Variant
    back: Variant
    sum: Variant

    def parts(self, count: int) -> int:
        return min(ceil_div(count, self.rows * LEAST_TILES), MOST_PARTS.value)


@cache
def _plan(width: int, size: int, relu: bool) -> _Plan:
    columns = min(power_of_two(width), MOST_COLUMNS)
    rows = TILE_BYTES // size // columns
    tile = {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": WARPS}
    return _Plan(
        rows,
        ceil_div(width, columns),
        measure_columns.bind(**tile, STAGES=STAGES),
        merge_moments.bind(WIDTH=width, COLUMNS=MERGED_COLUMNS),
        finish_rows.bind(RELU=relu, **tile),
        normalise_back.bind(RELU=relu, **tile, STAGES=STAGES),
        normalise_back.bind(RELU=relu, **tile, STAGES=1),
        sum_columns.bind(**tile, STAGES=STAGES),
    )


@cache
def _adding(width: int) -> Variant:
    return sum_columns.bind(WIDTH=width, ROWS=MOST_PARTS.value, COLUMNS=MERGED_COLUMNS, STAGES=1)


def _add_parts(partial_sums: Tensor, *shape: int) -> Tensor:
    (parts, width), sums = partial_sums.shape, partial_sums.new_empty(shape)
    _adding(width).launch(ceil_div(width, MERGED_COLUMNS), (partial_sums, parts, sums))
    return sums


def column_sums(rows: Tensor) -> Tensor:
    """In float32. PyTorch takes several times as long over tall, narrow matrices."""
    count, width = rows.shape
    plan = _plan(width, rows.itemsize, False)
    partial_sums = rows.new_empty(parts := plan.parts(count), width, dtype=torch.float32)
    plan.sum.launch(parts * plan.blocks, (rows, count, partial_sums))
    return _add_parts(partial_sums, width)


def statistics(rows: Tensor, updates: tuple[Any, ...]) -> Tensor:
    """Each column's mean and biased variance: float32 [2, C]."""
    count, width = rows.shape
    plan = _plan(width, rows.itemsize, False)
    moments = rows.new_empty(parts := plan.parts(count), 3, width, dtype=torch.float32)
    found = moments.new_empty(2, width)
    plan.measure.launch(parts * plan.blocks, (rows, count, moments))
    plan.merge.launch(ceil_div(width, MERGED_COLUMNS), (moments, parts, found, *updates))
    return found


def finish(rows: Tensor, *parts: Any) -> Tensor:
    """`parts` are the scale, shift, statistics, eps and residual, and whether to apply ReLU."""
    count, width = rows.shape
    plan, out = _plan(width, rows.itemsize, parts[-1]), rows.new_empty(count, width)
    plan.finish.launch(ceil_div(count, plan.rows) * plan.blocks, (rows, count, *parts[:-1], out))
    return out


def gradients(
    grad: Tensor, saved: tuple[Any, ...], eps: float, relu: bool, for_residual: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Those of the rows, of the shift and the scale as [2, C], and of the residual."""
    count, width = grad.shape
    plan, shared = _plan(width, grad.itemsize, relu), (grad, count, *saved, eps)
    partial_sums = grad.new_empty(parts := plan.parts(count), 2 * width, dtype=torch.float32)
    plan.sum_back.launch(parts * plan.blocks, (*shared, partial_sums, None, None))
    sums, grad_rows = _add_parts(partial_sums, 2, width), grad.new_empty(count, width)
    masked = grad.new_empty(count, width) if for_residual and relu else None
    plan.back.launch(ceil_div(count, plan.rows) * plan.blocks, (*shared, sums, grad_rows, masked))
    return grad_rows, sums, grad if for_residual and masked is None else masked
