"""Kernels of batch normalisation. Sums have a fixed order, so results repeat bit for bit."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from voxtile import tiles
from voxtile.epilogue import Epilogue
from voxtile.runtime.indexing import ceil_div, power_of_two
from voxtile.runtime.launch import Kernel, Variant

TILE_BYTES = 8192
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
) -> None:
    """Welford's method in every lane. `moments` is [parts, 3, WIDTH]."""
    part, parts, columns, real = _part(WIDTH, COLUMNS)
    counts = tl.zeros((ROWS, COLUMNS), tl.float32)
    means, squares, steps = counts, counts, tl.zeros((), tl.float32)
    for tile in range(part, tl.cdiv(count, ROWS), parts):
        offsets, mask = _tile(tile, count, columns, real, WIDTH, ROWS)
        values = tl.load(rows + offsets, mask).to(tl.float32)
        steps += 1
        apart = tl.where(mask, values - means, 0)
        moved = apart * (1 / steps)
        means += moved
        squares += apart * (apart - moved)
    last_row = (part + (steps.to(tl.int32) - 1) * parts) * ROWS + tl.arange(0, ROWS)
    counts += tl.where(last_row < count, steps, steps - 1)[:, None]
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
    mean: tl.tensor,
    variance: tl.tensor,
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
    tl.store(mean + columns, centre, real)
    tl.store(variance + columns, squares / count, real)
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
    out: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    eps: tl.float32,
    RELU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile, _, columns, real = _part(WIDTH, COLUMNS)
    offsets, mask = _tile(tile, count, columns, real, WIDTH, ROWS)
    values = tl.load(rows + offsets, mask).to(tl.float32)
    values = tiles.finish(values, columns, real, bias, scale, shift, mean, variance, eps)
    tiles.store_finished(out, values, offsets, mask, residual, RELU)


@Kernel
def normalise_back(
    grad: tl.tensor,
    count: tl.int32,
    rows: tl.tensor,
    activated: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    eps: tl.float32,
    sums: tl.tensor,
    grad_rows: tl.tensor,
    grad_residual: tl.tensor,
    RELU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Without `grad_rows`, write each part's sums for the shift and the scale. With it, read them.

    Without a residual the ReLU's input is computed again, which saves reading `activated`.
    """
    part, parts, columns, real = _part(WIDTH, COLUMNS)
    for_shift = tl.zeros((ROWS, COLUMNS), tl.float32)
    for_scale = for_shift
    for tile in range(part, tl.cdiv(count, ROWS), parts):
        offsets, mask = _tile(tile, count, columns, real, WIDTH, ROWS)
        passed = tl.load(grad + offsets, mask, other=0).to(tl.float32)
        values = tl.load(rows + offsets, mask, other=0).to(tl.float32)
        standard = tiles.finish(values, columns, real, None, None, None, mean, variance, eps)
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
            passed -= (tl.load(sums + columns, real) / count)[None, :]
            passed -= standard * (tl.load(sums + WIDTH + columns, real) / count)[None, :]
            passed = tiles.finish(passed, columns, real, None, scale, None, None, variance, eps)
            tiles.store_finished(grad_rows, passed, offsets, mask, None, False)
    if grad_rows is None:
        tl.store(sums + part * 2 * WIDTH + columns, tl.sum(for_shift, 0), real)
        tl.store(sums + (part * 2 + 1) * WIDTH + columns, tl.sum(for_scale, 0), real)


class _Plan(NamedTuple):
    rows: int  # of a tile
    blocks: int  # tiles across
    measure: Variant
    merge: Variant
    finish: Variant
    back: Variant


@cache
def _plan(width: int, size: int, relu: bool) -> _Plan:
    columns = min(power_of_two(width), MOST_COLUMNS)
    tile = {"WIDTH": width, "ROWS": TILE_BYTES // size // columns, "COLUMNS": columns}
    return _Plan(
        tile["ROWS"],
        ceil_div(width, columns),
        measure_columns.bind(**tile, num_warps=8),
        merge_moments.bind(WIDTH=width, COLUMNS=MERGED_COLUMNS),
        finish_rows.bind(RELU=relu, **tile, num_warps=8),
        normalise_back.bind(RELU=relu, **tile, num_warps=8),
    )


def statistics(rows: Tensor, running: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """Each column's mean and biased variance, in float32. Updates `running`."""
    count, width = rows.shape
    plan = _plan(width, rows.itemsize, False)
    parts = min(ceil_div(count, plan.rows), MOST_PARTS.value)
    moments = rows.new_empty(parts, 3, width, dtype=torch.float32)
    mean, variance = moments.new_empty(width), moments.new_empty(width)
    plan.measure.launch(parts * plan.blocks, (rows, count, moments))
    programs = ceil_div(width, MERGED_COLUMNS)
    plan.merge.launch(programs, (moments, parts, mean, variance, *running))
    return mean, variance


def finish(rows: Tensor, epilogue: Epilogue) -> Tensor:
    count, width = rows.shape
    plan, out = _plan(width, rows.itemsize, epilogue.relu), rows.new_empty(count, width)
    programs = ceil_div(count, plan.rows) * plan.blocks
    plan.finish.launch(programs, (rows, count, out, *epilogue.arguments()))
    return out


def gradients(
    grad: Tensor, rows: Tensor, activated: Tensor | None, epilogue: Epilogue, for_residual: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Those of the rows, of the shift and the scale as [2, C], and of the residual."""
    count, width = rows.shape
    plan = _plan(width, rows.itemsize, epilogue.relu)
    tile_count = ceil_div(count, plan.rows)
    parts = min(tile_count, MOST_PARTS.value)
    _, scale, shift, _, *standardising = epilogue.arguments()
    shared = grad, count, rows, activated, scale, shift, *standardising
    partial_sums = rows.new_empty(parts, 2, width, dtype=torch.float32)
    plan.back.launch(parts * plan.blocks, (*shared, partial_sums, None, None))
    sums, grad_rows = partial_sums.sum(0), rows.new_empty(count, width)
    masked = rows.new_empty(count, width) if for_residual and epilogue.relu else None
    plan.back.launch(tile_count * plan.blocks, (*shared, sums, grad_rows, masked))
    return grad_rows, sums, grad if for_residual and masked is None else masked
