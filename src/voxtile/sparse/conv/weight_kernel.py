"""The weight gradient: each tap's pairs are dealt out to workers, whose float32 sums are added."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from voxtile import tiles
from voxtile.runtime import device
from voxtile.runtime.indexing import ceil_div, power_of_two
from voxtile.runtime.launch import Kernel, Variant
from voxtile.sparse.conv import configs
from voxtile.sparse.conv.operands import WeightView, aligned, aligned_channels
from voxtile.sparse.rulebook.tiled import TiledTable

SUM_TILE = 2048  # partial sums that one program adds at a time


@triton.jit
def _teams(
    counts: tl.tensor, workers: tl.tensor, TAPS: tl.constexpr, TAP_LANES: tl.constexpr
) -> tl.tensor:
    """Each tap's number of workers: one, and a share of the others in proportion to its pairs."""
    tap = tl.arange(0, TAP_LANES)
    count = tl.load(counts + tap, tap < TAPS, other=0).to(tl.int64)
    share = count * (workers - TAPS) // tl.maximum(tl.sum(count), 1)
    return tap, tl.where(tap < TAPS, 1 + share.to(tl.int32), 0)


@triton.jit
def _gather(
    matrix: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Columns of one group of WIDTH channels, at which `matrix` starts."""
    mask = live[:, None] & tiles.within(columns, WIDTH, TILE)[None, :]
    offsets = row.to(tl.int64)[:, None] * (GROUPS * WIDTH) + columns[None, :]
    return tl.load(matrix + offsets, mask, other=0.0)


@Kernel
def multiply_pairs(
    grad: tl.tensor,
    rows: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    listed: tl.int32,
    capacity: tl.int32,
    grad_side: tl.int32,
    workers: tl.int32,
    out: tl.tensor,
    PARTIAL: tl.constexpr,
    DEPTHWISE: tl.constexpr,
    GRAD_WIDTH: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    PAIRS: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    TAP_LANES: tl.constexpr,
) -> None:
    """One worker's sum for one tile: into [workers, outputs, inputs], or else into the result.

    A team takes its tap's blocks of pairs in turn. So all workers sweep the rows together, and
    find in the cache what other taps have just read. A DEPTHWISE weight is one group with one
    input, and its gradient is the diagonal of the full one.
    """
    INPUT_BLOCKS: tl.constexpr = (INPUTS + INPUT_TILE - 1) // INPUT_TILE
    BLOCKS: tl.constexpr = (OUTPUTS + OUTPUT_TILE - 1) // OUTPUT_TILE * INPUT_BLOCKS
    worker = tl.program_id(0) // (GROUPS * BLOCKS)
    group = tl.program_id(0) // BLOCKS % GROUPS
    block = tl.program_id(0) % BLOCKS
    outputs = block // INPUT_BLOCKS * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    inputs = (block if DEPTHWISE else block % INPUT_BLOCKS) * INPUT_TILE + tl.arange(0, INPUT_TILE)

    taps, sizes = _teams(counts, workers, TAPS, TAP_LANES)
    before = tl.cumsum(sizes, 0) <= worker
    tap = tl.sum(before.to(tl.int32))
    if tap < TAPS:  # rounding leaves a few workers without a team
        member = worker - tl.sum(tl.where(before, sizes, 0))
        team = tl.sum(tl.where(taps == tap, sizes, 0))
        count = tl.load(counts + tap)
        own = tl.where(tap < listed, tap, TAPS - 1 - tap).to(tl.int64)
        side = tl.where(tap < listed, grad_side, 1 - grad_side)
        grad_list = lists + (side * listed + own) * capacity
        row_list = lists + ((1 - side) * listed + own) * capacity
        grad += group * GRAD_WIDTH
        rows += group * ROW_WIDTH
        total = tl.zeros((OUTPUT_TILE, INPUT_TILE), tl.float32)
        for first in range(member * PAIRS, count, team * PAIRS):
            pair = first + tl.arange(0, PAIRS)
            live = pair < count
            grad_row = tl.load(grad_list + pair, live)
            row = tl.load(row_list + pair, live)
            left = _gather(grad, grad_row, live, outputs, GRAD_WIDTH, GROUPS, OUTPUT_TILE)
            right = _gather(rows, row, live, inputs, ROW_WIDTH, GROUPS, INPUT_TILE)
            total = tl.dot(tl.trans(left), right, total, input_precision=PRECISION)
        if DEPTHWISE:
            sums = tl.sum(tl.where(outputs[:, None] == inputs[None, :], total, 0), 1)[:, None]
            columns = tl.arange(0, 1)
        else:
            sums, columns = total, inputs
        if PARTIAL:
            out_rows = (worker * GROUPS + group) * OUTPUTS + outputs
        else:
            out_rows = (group * OUTPUTS + outputs) * TAPS + tap
        out_rows = tl.where(tiles.within(outputs, OUTPUTS, OUTPUT_TILE), out_rows, -1)
        real = tiles.within(columns, INPUTS, INPUT_TILE)
        tiles.store_rows(out, sums, out_rows, columns, real, None, False, INPUTS)


@Kernel
def sum_teams(
    partials: tl.tensor,
    counts: tl.tensor,
    workers: tl.int32,
    out: tl.tensor,
    MEMBERS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    TAP_LANES: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = OUTPUTS * INPUTS
    tap = tl.program_id(0) % TAPS
    element = tl.program_id(0) // TAPS * ELEMENTS + tl.arange(0, ELEMENTS)
    real = tiles.within(element, SIZE, ELEMENTS)
    taps, sizes = _teams(counts, workers, TAPS, TAP_LANES)
    start = tl.sum(tl.where(taps < tap, sizes, 0))
    end = tl.sum(tl.where(taps <= tap, sizes, 0))
    total = tiles.sum_parts(partials, start, end, element, real, SIZE, MEMBERS)
    place = (element // INPUTS * TAPS + tap) * INPUTS + element % INPUTS
    tl.store(out + place, total.to(out.dtype.element_ty), real)


class _Plan(NamedTuple):
    multiply: Variant
    blocks: int  # programs for each worker
    config: configs.PairConfig
    add: Variant | None  # None if each worker has a tap to itself
    add_programs: int


@cache
def _plan(
    chip: device.Chip,
    size: int,
    precision: str,
    groups: int,
    outputs: int,
    taps: int,
    inputs: int,
    is_depthwise: bool,
) -> _Plan:
    """For the channels of one group."""
    if is_depthwise:
        side = min(outputs, configs.MOST_DIAGONAL)
        squares = ceil_div(outputs, side)
        config = configs.pair_config(chip, size, precision, side, side, taps, squares)
    else:
        config = configs.pair_config(chip, size, precision, inputs, outputs, taps, groups)
    sizes = {"TAPS": taps, "INPUTS": inputs, "TAP_LANES": power_of_two(taps)}
    multiply = multiply_pairs.bind(
        PARTIAL=config.workers > taps,
        DEPTHWISE=is_depthwise,
        GRAD_WIDTH=aligned_channels(outputs, size),
        ROW_WIDTH=aligned_channels(outputs if is_depthwise else inputs, size),
        PRECISION=config.precision,
        PAIRS=config.pairs,
        OUTPUT_TILE=config.outputs,
        INPUT_TILE=config.inputs,
        GROUPS=groups,
        OUTPUTS=outputs,
        **sizes,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    blocks = groups * ceil_div(outputs, config.outputs) * ceil_div(inputs, config.inputs)
    if config.workers == taps:
        return _Plan(multiply, blocks, config, None, 0)
    members = min(power_of_two(ceil_div(config.workers, taps)), 64)
    step = SUM_TILE // members
    add = sum_teams.bind(MEMBERS=members, ELEMENTS=step, OUTPUTS=groups * outputs, **sizes)
    return _Plan(multiply, blocks, config, add, taps * ceil_div(groups * outputs * inputs, step))


def _diagonal_blocks(full: Tensor, merged: int) -> Tensor:
    """Of [groups, outputs, taps, inputs], where each group was merged from several."""
    (groups, outputs, taps, inputs), (per_group, per_output, *_) = full.shape, full.stride()
    height, width = outputs // merged, inputs // merged
    strides = per_group, height * per_output + width, inputs, 1
    return full.as_strided((groups, merged, height * taps, width), strides).contiguous()


def weight_gradient(
    grad: Tensor,
    rows: Tensor,
    table: TiledTable,
    rows_are_sources: bool,
    view: WeightView,
    dtype: torch.dtype,
) -> Tensor:
    """As the portable `weight_gradient`."""
    channels, taps, inputs = view.stored[0], table.taps, view.stored[-1]
    groups = 1 if view.is_depthwise else view.groups
    merged, groups, outputs, inputs = configs.merged_groups(
        rows.itemsize, groups, channels // groups, inputs
    )
    shape = groups, outputs, taps, inputs
    precision = device.precision(table.chip, rows.dtype)
    plan = _plan(table.chip, rows.itemsize, precision, *shape, view.is_depthwise)
    # Few pairs do not repay the partial sums of many workers.
    workers = min(plan.config.workers, taps + table.capacity * taps // (8 * plan.config.pairs))
    lists, counts = table.pairs
    out = rows.new_empty(view.stored if merged == 1 else shape, dtype=dtype)
    sums = rows.new_empty(workers, channels * inputs, dtype=torch.float32) if plan.add else out
    operands = aligned(grad, groups), aligned(rows, groups), lists, counts
    sizes = lists.shape[1], table.capacity, int(rows_are_sources), workers
    plan.multiply.launch(workers * plan.blocks, (*operands, *sizes, sums))
    if plan.add:
        plan.add.launch(plan.add_programs, (sums, counts, workers, out))
    return out if merged == 1 else _diagonal_blocks(out, merged).view(view.stored)
