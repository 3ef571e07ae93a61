"""Reductions over a table's taps as a compiled loop for a CPU."""

from typing import Any, NamedTuple

import torch
from numba import float32
from torch import Tensor

from voxtile.epilogue import Epilogue
from voxtile.runtime.cpu_launch import (
    MOVE,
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
from voxtile.sparse.channelwise.reduction import Terms
from voxtile.sparse.cpu_segments import larger
from voxtile.sparse.rulebook.cpu_pairs import list_pairs, table_fields, tap_entries
from voxtile.sparse.rulebook.sites import Table
from voxtile.sparse.segments import Reduction

BAND = 512  # target rows, which stay in cache while every tap passes
SUM, MEAN, MAX = range(3)


class _Job(NamedTuple):
    table: Ints
    table_step: int
    target_rows: int
    taps: int
    channels: int
    reduction: int
    rows: Floats
    out: Floats
    by_tap: Floats
    by_pair: Floats
    of_targets: Floats
    of_sources: Floats
    counts: Longs
    sources: Longs
    targets: Longs


@helper
def _take_pair(job: _Job, tap: int, source: int, target: int, is_first: bool) -> None:
    channels = job.channels
    values, out = after(job.rows, source * channels), after(job.out, target * channels)
    if job.reduction == MAX:
        for c in range(channels):
            value, best = values[c], out[c]
            out[c] = value if is_first else larger(value, best)
    elif is_given(job.of_targets):
        of_target = after(job.of_targets, target * channels)
        for c in range(channels):
            own, rival = of_target[c], job.of_sources[source * channels + c]
            value, ties = values[c], (own == rival) | (own != own) & (rival != rival)
            out[c] += value if ties else float32(0)
    elif is_given(job.by_tap):
        for c in range(channels):
            out[c] += values[c] * job.by_tap[tap * channels + c]
    else:
        factor = job.by_pair[target * job.taps + tap] if is_given(job.by_pair) else float32(1)
        for c in range(channels):
            out[c] += values[c] * factor


@CpuKernel
def reduce_bands(block: Longs) -> None:
    job = own_job(block, _Job)
    while True:
        top = next_task(block) * BAND
        if top >= job.target_rows:
            return
        height, out = min(BAND, job.target_rows - top), after(job.out, top * job.channels)
        for at in range(height * job.channels):
            out[at] = 0
        for row in range(height):
            job.counts[row] = 0
        for tap in range(job.taps):
            entries = tap_entries(job, tap, top)
            for pair in range(list_pairs(entries, height, job.sources, 1, job.targets, 1)):
                row = job.targets[pair]
                _take_pair(job, tap, job.sources[pair], top + row, job.counts[row] == 0)
                job.counts[row] += 1
        if job.reduction == MEAN:
            for row in range(height):
                count = float32(max(job.counts[row], 1))
                for c in range(job.channels):
                    out[row * job.channels + c] /= count


def launch(
    rows: Tensor, table: Table, reduction: Reduction, terms: Terms, epilogue: Epilogue
) -> Tensor:
    count, channels = len(table.neighbours), rows.shape[1]
    out = rows.new_empty(count, channels, dtype=torch.float32)
    factors: dict[str, Any] = {
        name: term if term is None else term.float() for name, term in terms._asdict().items()
    }
    job = _Job(
        **table_fields(table),
        channels=channels,
        reduction={"sum": SUM, "mean": MEAN, "max": MAX}[reduction],
        rows=rows.float(),
        out=out,
        **factors,
        counts=Scratch(BAND, 8),
        sources=Scratch(BAND, 8),
        targets=Scratch(BAND, 8),
    )
    reduce_bands.launch(job, MOVE * out.numel())
    return epilogue.overwrite(out).to(rows.dtype)
