"""Reductions over groups of rows, each in order, as a compiled loop for a CPU."""

from typing import Any, NamedTuple

import torch
from numba import float32
from torch import Tensor

from voxtile.runtime.cpu_launch import (
    MOVE,
    CpuKernel,
    Doubles,
    Floats,
    Longs,
    Scratch,
    after,
    helper,
    is_given,
    next_task,
    own_job,
)
from voxtile.sparse.segments import Reduction

TASK = 64  # pieces


class _Job(NamedTuple):
    values: Floats
    width: int
    order: Longs
    offsets: Longs
    weights: Floats
    out: Floats  # each row is a piece: one of the `parts` of a group
    pieces: int
    parts: int
    is_max: int
    is_mean: int
    doubles: Doubles  # for sums in float64


@helper
def larger(value: float, best: float) -> float:
    """NaN wins."""
    return value if (value > best) | (value != value) else best


@helper
def _reduce(job: _Job, total: Any, start: int, end: int, out: Floats) -> None:
    for c in range(job.width):
        total[c] = -torch.inf if job.is_max and end > start else 0
    for place in range(start, end):
        row = after(job.values, job.order[place] * job.width)
        if job.is_max:
            for c in range(job.width):
                total[c] = larger(row[c], total[c])
        else:
            factor = job.weights[place] if is_given(job.weights) else float32(1)
            for c in range(job.width):
                total[c] += row[c] * factor
    count = end - start if job.is_mean else 1
    for c in range(job.width):
        out[c] = total[c] / count if count > 1 else total[c]


@CpuKernel
def reduce_pieces(block: Longs) -> None:
    job = own_job(block, _Job)
    while True:
        top = next_task(block) * TASK
        if top >= job.pieces:
            return
        for piece in range(top, min(top + TASK, job.pieces)):
            group, part = divmod(piece, job.parts)
            first, count = job.offsets[group], job.offsets[group + 1] - job.offsets[group]
            start, end = first + count * part // job.parts, first + count * (part + 1) // job.parts
            if job.is_max and count > 0:
                end = max(end, start + 1)
            out = after(job.out, piece * job.width)
            if is_given(job.doubles):
                _reduce(job, job.doubles, start, end, out)
            else:
                _reduce(job, out, start, end, out)


def launch(
    values: Tensor,
    order: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    out: Tensor,
    reduction: Reduction,
    wide: torch.dtype,
    parts: int,
) -> None:
    """For an `out` no wider than float32."""
    pieces, width = out.shape
    floats = out if out.dtype == torch.float32 else out.new_empty(out.shape, dtype=torch.float32)
    job = _Job(
        values=values.float(),
        width=width,
        order=order,
        offsets=offsets,
        weights=None if weights is None else weights.float(),
        out=floats,
        pieces=pieces,
        parts=parts,
        is_max=reduction == "max",
        is_mean=reduction == "mean",
        doubles=Scratch(width, 8) if wide == torch.float64 else None,
    )
    reduce_pieces.launch(job, MOVE * len(order) * width)
    out.copy_(floats)
