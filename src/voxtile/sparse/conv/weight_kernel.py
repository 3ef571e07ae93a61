"""The weight gradient: each tap's pairs are dealt out to workers, whose float32 sums are added."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from voxtile import tiles
from voxtile.runtime import device
from voxtile.runtime.indexing import ceil_div, power_of_two
from voxtile.runtime.launch import Kernel
from voxtile.sparse.conv import configs
from voxtile.sparse.conv.operands import aligned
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
    TILE: tl.constexpr,
) -> tl.tensor:
    mask = live[:, None] & tiles.within(columns, WIDTH, TILE)[None, :]
    return tl.load(matrix + row.to(tl.int64)[:, None] * WIDTH + columns[None, :], mask, other=0.0)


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
    GRAD_WIDTH: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    PAIRS: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    TAP_LANES: tl.constexpr,
) -> None:
    """One worker's sum for one tile: into [workers, outputs, inputs], or else into the result.

    A team takes its tap's blocks of pairs in turn. So all workers sweep the rows together, and
    find in the cache what other taps have just read.
    """
    INPUT_BLOCKS: tl.constexpr = (INPUTS + INPUT_TILE - 1) // INPUT_TILE
    BLOCKS: tl.constexpr = (OUTPUTS + OUTPUT_TILE - 1) // OUTPUT_TILE * INPUT_BLOCKS
    worker = tl.program_id(0) // BLOCKS
    block = tl.program_id(0) % BLOCKS
    outputs = block // INPUT_BLOCKS * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    inputs = block % INPUT_BLOCKS * INPUT_TILE + tl.arange(0, INPUT_TILE)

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
        total = tl.zeros((OUTPUT_TILE, INPUT_TILE), tl.float32)
        for first in range(member * PAIRS, count, team * PAIRS):
            pair = first + tl.arange(0, PAIRS)
            live = pair < count
            grad_row = tl.load(grad_list + pair, live)
            row = tl.load(row_list + pair, live)
            left = _gather(grad, grad_row, live, outputs, GRAD_WIDTH, OUTPUT_TILE)
            right = _gather(rows, row, live, inputs, ROW_WIDTH, INPUT_TILE)
            total = tl.dot(tl.trans(left), right, total, input_precision=PRECISION)
        if PARTIAL:
            out_rows = worker * OUTPUTS + outputs
        else:
            out_rows = outputs * TAPS + tap
        out_rows = tl.where(tiles.within(outputs, OUTPUTS, OUTPUT_TILE), out_rows, -1)
        tiles.store_rows(
            out, total, out_rows, inputs, None, None, None, None, False, INPUTS, INPUT_TILE
        )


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
    total = tl.zeros((MEMBERS, ELEMENTS), tl.float32)
    for first in range(start, end, MEMBERS):
        worker = (first + tl.arange(0, MEMBERS))[:, None]
        offsets = worker.to(tl.int64) * SIZE + element[None, :]
        total += tl.load(partials + offsets, (worker < end) & real[None, :], other=0.0)
    place = (element // INPUTS * TAPS + tap) * INPUTS + element % INPUTS
    tl.store(out + place, tl.sum(total, 0).to(out.dtype.element_ty), real)


def weight_gradient(
    grad: Tensor, rows: Tensor, table: TiledTable, rows_are_sources: bool, dtype: torch.dtype
) -> Tensor:
    """As the portable `weight_gradient`."""
    outputs, taps, inputs = grad.shape[1], table.taps, rows.shape[1]
    grad, rows = aligned(grad), aligned(rows)
    precision = device.precision(table.chip, rows.dtype)
    config = configs.pair_config(table.chip, rows.itemsize, precision, inputs, outputs, taps)
    blocks = ceil_div(outputs, config.outputs) * ceil_div(inputs, config.inputs)
    partial = config.workers > taps
    # Few pairs do not repay the partial sums of many workers.
    workers = min(config.workers, taps + table.capacity * taps // (8 * config.pairs))
    lists, counts = table.pairs
    out = rows.new_empty(outputs, taps, inputs, dtype=dtype)
    sums = rows.new_empty(workers, outputs, inputs, dtype=torch.float32) if partial else out
    sizes = {"OUTPUTS": outputs, "TAPS": taps, "INPUTS": inputs, "TAP_LANES": power_of_two(taps)}
    multiply_pairs(
        workers * blocks,
        *(grad, rows, lists, counts, lists.shape[1], table.capacity),
        *(int(rows_are_sources), workers, sums),
        PARTIAL=partial,
        GRAD_WIDTH=grad.shape[1],
        ROW_WIDTH=rows.shape[1],
        PRECISION=config.precision,
        PAIRS=config.pairs,
        OUTPUT_TILE=config.outputs,
        INPUT_TILE=config.inputs,
        **sizes,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    if partial:
        members = min(power_of_two(ceil_div(config.workers, taps)), 64)
        elements = SUM_TILE // members
        programs = taps * ceil_div(outputs * inputs, elements)
        sum_teams(programs, sums, counts, workers, out, MEMBERS=members, ELEMENTS=elements, **sizes)
    return out
