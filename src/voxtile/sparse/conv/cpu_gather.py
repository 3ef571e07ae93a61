"""Sparse convolution as a compiled loop for a CPU. It multiplies rows where they lie."""

from typing import NamedTuple

import torch
from numba import float32
from torch import Tensor

from voxtile.epilogue import Epilogue
from voxtile.runtime.cpu_launch import (
    CpuKernel,
    Floats,
    Ints,
    Longs,
    Scratch,
    after,
    helper,
    is_given,
    next_task,
    own_job,
)
from voxtile.runtime.cpu_vectors import LANES, SIDE, copy_transposed, prefetch
from voxtile.runtime.indexing import ceil_div, round_up
from voxtile.sparse.conv import cpu_tiles as tiles
from voxtile.sparse.conv.cpu_tiles import BAND, COLUMNS, TILE
from voxtile.sparse.conv.operands import WeightView
from voxtile.sparse.rulebook.cpu_pairs import list_pairs, table_fields, tap_entries
from voxtile.sparse.rulebook.sites import Table

DEPTH = 256  # input channels whose weights stay in the second cache
AHEAD = 2 * TILE  # pairs, at which rows are prefetched
LEAST_BAND = 256  # target rows that repay a task's copy of the weights


class _Job(NamedTuple):
    tasks: int  # each is a band of target rows and a block of one group's outputs
    band: int
    table: Ints
    table_step: int
    target_rows: int
    taps: int
    mirror: int
    groups: int
    inputs: int  # of one group, as are the outputs
    outputs: int
    rows: Floats
    weight: Floats
    group_step: int
    output_step: int
    tap_step: int
    input_step: int
    out: Floats
    gain: Floats
    offset: Floats
    residual: Floats
    relu: int
    sums: Floats
    panels: Floats
    sources: Longs
    targets: Longs


@helper
def _copy_weights(job: _Job, weight: Floats, depth: int, width: int) -> None:
    if job.input_step == 1 and depth % SIDE == 0 and width % LANES == 0:
        for column in range(0, width, SIDE):
            for k in range(0, depth, SIDE):
                block = after(weight, column * job.output_step + k)
                place = after(job.panels, tiles.in_panels(k, column, depth))
                copy_transposed(place, block, job.output_step)
    else:
        for k in range(depth):
            row = after(weight, k * job.input_step)
            tiles.copy_to_panels(job.panels, k, depth, row, job.output_step, width)


@helper
def _add_products(job: _Job, rows: Floats, pairs: int, depth: int, width: int) -> None:
    for first in range(0, pairs, TILE):
        sources, targets = after(job.sources, first), after(job.targets, first)
        for column in range(0, width, LANES):
            if column < depth:
                for pair in range(AHEAD, AHEAD + TILE):
                    prefetch(rows, sources[pair] + column)
            sums, panel = after(job.sums, column), after(job.panels, column * depth)
            tiles.add_tile(sums, targets, rows, sources, 1, panel, depth)


@helper
def _finish(job: _Job, top: int, height: int, left: int, width: int) -> None:
    for row in range(height):
        sums = after(job.sums, row * tiles.whole_lanes(width))
        at = (top + row) * job.groups * job.outputs + left
        for column in range(width):
            value = sums[column]
            if is_given(job.gain):
                value *= job.gain[left + column]
            if is_given(job.offset):
                value += job.offset[left + column]
            if is_given(job.residual):
                value += job.residual[at + column]
            job.out[at + column] = float32(0) if job.relu and value < 0 else value


@CpuKernel
def gather_bands(block: Longs) -> None:
    job = own_job(block, _Job)
    sources, targets, row_step = job.sources, job.targets, job.groups * job.inputs
    while True:
        task = next_task(block)
        if task >= job.tasks:
            return
        task, left, width = tiles.column_block(task, job.outputs)
        top, group = task // job.groups * job.band, task % job.groups
        height, padded = min(job.band, job.target_rows - top), tiles.whole_lanes(width)
        weight = after(job.weight, group * job.group_step + left * job.output_step)
        tiles.clear(job.sums, (height + 1) * padded)
        for tap in range(job.taps):
            entries = tap_entries(job, tap, top)
            pairs = list_pairs(entries, height, sources, row_step, targets, padded)
            if pairs == 0:
                continue
            for spare in range(pairs, pairs + TILE + AHEAD):  # these drain into a last row of sums
                sources[spare], targets[spare] = 0, height * padded
            matrix = after(weight, (job.taps - 1 - tap if job.mirror else tap) * job.tap_step)
            for done in range(0, job.inputs, DEPTH):
                depth, rows = min(DEPTH, job.inputs - done), after(job.rows, group * job.inputs)
                _copy_weights(job, after(matrix, done * job.input_step), depth, width)
                _add_products(job, after(rows, done), pairs, depth, width)
        _finish(job, top, height, group * job.outputs + left, width)


def _band_height(rows: int, blocks: int) -> int:
    """Threads get several tasks each, since a scene is denser in some places."""
    threads = torch.get_num_threads()
    most = BAND if threads == 1 else min(max(rows * blocks // (4 * threads), LEAST_BAND), BAND)
    return ceil_div(rows, ceil_div(rows, most)) if rows else 1


def gather_multiply(
    rows: Tensor, table: Table, mirror: bool, weight: Tensor, view: WeightView, epilogue: Epilogue
) -> Tensor:
    """As the portable `gather_multiply`."""
    weight, residual = view.of(weight.float()), epilogue.residual
    (groups, outputs, _, inputs), count = weight.shape, len(table.neighbours)
    out = rows.new_empty(count, view.outputs, dtype=torch.float32)
    gain, offset = epilogue.folded(out)
    blocks, padded = groups * ceil_div(outputs, COLUMNS), round_up(min(outputs, COLUMNS), LANES)
    band = _band_height(count, blocks)
    job = _Job(
        tasks=ceil_div(count, band) * blocks,
        band=band,
        **table_fields(table),
        mirror=mirror,
        groups=groups,
        inputs=inputs,
        outputs=outputs,
        rows=rows.float().contiguous(),
        weight=weight,
        group_step=weight.stride(0),
        output_step=weight.stride(1),
        tap_step=weight.stride(2),
        input_step=weight.stride(3),
        out=out,
        gain=gain if gain is None else gain.float(),
        offset=offset if offset is None else offset.float().contiguous(),
        residual=None if residual is None else residual.float().contiguous(),
        relu=epilogue.relu,
        sums=Scratch((band + 1) * padded),
        panels=Scratch(min(inputs, DEPTH) * padded),
        sources=Scratch(band + TILE + AHEAD, 8),
        targets=Scratch(band + TILE + AHEAD, 8),
    )
    gather_bands.launch(job, count * weight.numel())
    return out.to(rows.dtype)
