"""The weight gradient of sparse convolution as a compiled loop for a CPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from voxtile.runtime.cpu_launch import (
    CpuKernel,
    Floats,
    Ints,
    Longs,
    Scratch,
    after,
    helper,
    next_task,
    own_job,
)
from voxtile.runtime.cpu_vectors import LANES
from voxtile.runtime.indexing import ceil_div, round_up
from voxtile.sparse.conv import cpu_tiles as tiles
from voxtile.sparse.conv.cpu_tiles import BAND, COLUMNS, TILE
from voxtile.sparse.conv.operands import WeightView
from voxtile.sparse.rulebook.cpu_pairs import list_pairs, table_fields, tap_entries
from voxtile.sparse.rulebook.sites import Table

DEPTH = 127  # pairs at a time. Panels that lay a power of two apart would share cache sets
# Threads share a tap by parts of its rows, each with a gradient of its own.
LEAST_PART, PARTS_ELEMENTS = 8 * BAND, 2**22


class _Job(NamedTuple):
    tasks: int  # each is a part of the target rows and a block of one tap's matrix
    part: int
    table: Ints
    table_step: int
    target_rows: int
    taps: int
    rows_are_sources: int
    groups: int
    inputs: int  # of one group, as are the outputs
    outputs: int
    grad: Floats
    rows: Floats
    out: Floats
    sums: Floats
    sum_starts: Longs
    grad_panels: Floats
    grad_lanes: Longs
    grad_starts: Longs
    row_panels: Floats
    row_starts: Longs


@helper
def _sum_pairs(job: _Job, grad: Floats, rows: Floats, pairs: int, height: int, width: int) -> None:
    tiles.clear(job.sums, (height + 1) * tiles.whole_lanes(width))
    for done in range(0, pairs, DEPTH):
        depth = min(DEPTH, pairs - done)
        for k in range(depth):
            of_grad = after(grad, job.grad_starts[done + k])
            tiles.copy_to_panels(job.grad_panels, k, DEPTH, of_grad, 1, height)
            of_rows = after(rows, job.row_starts[done + k])
            tiles.copy_to_panels(job.row_panels, k, DEPTH, of_rows, 1, width)
        for column in range(0, width, LANES):
            sums, panel = after(job.sums, column), after(job.row_panels, column * DEPTH)
            for first in range(0, height, TILE):
                starts, lanes = after(job.sum_starts, first), after(job.grad_lanes, first)
                tiles.add_tile(sums, starts, job.grad_panels, lanes, LANES, panel, depth)


@CpuKernel
def sum_taps(block: Longs) -> None:
    job = own_job(block, _Job)
    grad_step, row_step = job.groups * job.outputs, job.groups * job.inputs
    while True:
        task = next_task(block)
        if task >= job.tasks:
            return
        task, first_input, width = tiles.column_block(task, job.inputs)
        task, first_output, height = tiles.column_block(task, job.outputs)
        task, tap = divmod(task, job.taps)
        part, group = divmod(task, job.groups)
        first_output, padded = first_output + group * job.outputs, tiles.whole_lanes(width)
        corner = ((part * grad_step + first_output) * job.taps + tap) * job.inputs + first_input
        for output in range(height + TILE):  # the spare ones drain into a last row of sums
            job.grad_lanes[output] = tiles.in_panels(0, min(output, height - 1), DEPTH)
            job.sum_starts[output] = min(output, height) * padded
        bottom = min((part + 1) * job.part, job.target_rows)
        for top in range(part * job.part, bottom, BAND):
            band = tap_entries(job, tap, top), min(BAND, bottom - top)
            grad = after(job.grad, first_output)
            rows = after(job.rows, group * job.inputs + first_input)
            if job.rows_are_sources:
                pairs = list_pairs(*band, job.row_starts, row_step, job.grad_starts, grad_step)
                grad = after(grad, top * grad_step)
            else:
                pairs = list_pairs(*band, job.grad_starts, grad_step, job.row_starts, row_step)
                rows = after(rows, top * row_step)
            if pairs:
                _sum_pairs(job, grad, rows, pairs, height, width)
                for output in range(height):
                    out = after(job.out, corner + output * job.taps * job.inputs)
                    for column in range(width):
                        out[column] += job.sums[output * padded + column]


def weight_gradient(
    grad: Tensor,
    rows: Tensor,
    table: Table,
    rows_are_sources: bool,
    view: WeightView,
    dtype: torch.dtype,
) -> Tensor:
    """As the portable `weight_gradient`."""
    (count, taps), groups = table.neighbours.shape, view.groups
    outputs, inputs = grad.shape[1] // groups, rows.shape[1] // groups
    parts = max(min(count // LEAST_PART, PARTS_ELEMENTS // (grad.shape[1] * taps * inputs)), 1)
    out = rows.new_zeros(parts, *view.stored, dtype=torch.float32)
    height, width = (round_up(min(channels, COLUMNS), LANES) for channels in (outputs, inputs))
    job = _Job(
        tasks=parts * groups * taps * ceil_div(outputs, COLUMNS) * ceil_div(inputs, COLUMNS),
        part=ceil_div(count, parts),
        **table_fields(table),
        rows_are_sources=rows_are_sources,
        groups=groups,
        inputs=inputs,
        outputs=outputs,
        grad=grad.float().contiguous(),
        rows=rows.float().contiguous(),
        out=out,
        sums=Scratch((height + 1) * width),
        sum_starts=Scratch(height + TILE, 8),
        grad_panels=Scratch(DEPTH * height),
        grad_lanes=Scratch(height + TILE, 8),
        grad_starts=Scratch(BAND, 8),
        row_panels=Scratch(DEPTH * width),
        row_starts=Scratch(BAND, 8),
    )
    sum_taps.launch(job, count * out[0].numel())
    return (out.sum(0) if parts > 1 else out[0]).to(dtype)
