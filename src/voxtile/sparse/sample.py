"""Features between the voxels, by linear interpolation on every axis."""

from typing import Any

import torch
from torch import Tensor

from voxtile.dtypes import widened
from voxtile.runtime.compiling import untraced
from voxtile.sparse.channelwise.reduction import Terms, reduce_taps
from voxtile.sparse.checks import (
    check_batch,
    check_floats,
    check_samples,
    float_features,
    refuse_second_derivative,
)
from voxtile.sparse.geometry import MAX_AXIS_SIZE, MAX_SITES, Geometry
from voxtile.sparse.rulebook.sites import Table
from voxtile.sparse.segments import Segments, reduce_rows
from voxtile.sparse.tensor import SparseTensor

NOWHERE = -2  # a position with no corner in the grid


@untraced
def sample_voxels(
    x: SparseTensor, positions: Tensor, batch: Tensor | None = None, *, normalize: bool = False
) -> Tensor:
    """Trilinear interpolation of `x` at `positions` [P, D], or its like for other D: [P, C].

    Positions count in voxels, and the centre of voxel i is at i + 0.5. `batch` gives each one's
    sample. Empty voxels count as zeros; with `normalize`, the others' weights are scaled to sum
    to 1. A position with no voxel near it, or one that is not finite, gives zeros.
    """
    rows, axes = float_features("x", x), len(x.shape)
    check_floats("positions", positions, x.device)
    if positions.shape[1:] != (axes,) or len(positions) << axes > MAX_SITES:
        raise ValueError(
            f"positions must be [P, {axes}] with P up to 2**{29 - axes}, "
            f"got shape {tuple(positions.shape)}"
        )
    samples = _samples(batch, positions, x.batch_size)
    from_centres = (positions.to(widened(positions.dtype)) - 0.5).nan_to_num(NOWHERE)
    from_centres = from_centres.clamp(NOWHERE, MAX_AXIS_SIZE)
    lowest = from_centres.detach().floor()
    corners = torch.cat([samples[:, None].int(), lowest.int()], dim=1)
    table = x.domain.around(corners, Geometry.of(axes, 2, 1, 0, 1))

    fractions = (from_centres - lowest).to(widened(rows.dtype))
    weights, *later = torch.stack([1 - fractions, fractions], dim=2).unbind(1)
    for pair in later:
        weights = (weights[:, :, None] * pair[:, None, :]).flatten(1)
    if normalize:
        total = weights.where(table.neighbours >= 0, 0).sum(1, keepdim=True)
        weights = weights / total.where(total > 0, 1)
    out: Tensor = _Blend.apply(x.domain.on_stream().merge(rows), weights.contiguous(), table)
    return out


def _samples(batch: Tensor | None, positions: Tensor, batch_size: int) -> Tensor:
    if batch is None:
        if batch_size > 1:
            raise ValueError(f"x has batch_size {batch_size}, so give each position's batch")
        return positions.new_zeros(len(positions), dtype=torch.int32)
    check_batch(batch, positions)
    if len(batch):
        lowest, highest = torch.stack(torch.aminmax(batch)).tolist()
        check_samples(lowest, highest, batch_size)
    return batch


class _Blend(torch.autograd.Function):
    """Each position's corners times their weights, summed."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, table: Table) -> Tensor:
        ctx.table, ctx.row_count = table, len(rows)
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights)
        return reduce_taps(rows, table, "sum", Terms(by_pair=weights))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        refuse_second_derivative("sample_voxels")
        (rows, weights), corners = ctx.saved_tensors, ctx.table.neighbours
        grad_rows = grad_weights = None
        if ctx.needs_input_grad[0]:
            _, pairs, offsets = Segments.of(corners.flatten(), ctx.row_count)
            grad_rows = reduce_rows(
                *(grad, pairs // corners.shape[1], offsets, "sum", weights.dtype, grad.dtype),
                weights=weights.flatten()[pairs],
            )
        if ctx.needs_input_grad[1]:
            padded = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])  # row -1 is an empty voxel
            wide = grad.to(weights.dtype)
            grad_weights = torch.stack([(wide * padded[c]).sum(1) for c in corners.T], dim=1)
        return grad_rows, grad_weights, None
