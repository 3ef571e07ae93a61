"""Repeatable reductions over groups of rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Segments(NamedTuple):
    """Rows grouped by owner: group g is `order[offsets[g]:offsets[g + 1]]`, in ascending order."""

    owners: Tensor  # each row's group, or -1
    order: Tensor
    offsets: Tensor

    @staticmethod
    def of(owners: Tensor, groups: int) -> "Segments":
        """Group rows that all have an owner."""
        with torch.inference_mode(False):  # the result is cached, and autograd may need it later
            ranked, order = torch.sort(owners, stable=True)
            firsts = torch.arange(groups + 1, device=owners.device, dtype=owners.dtype)
            return Segments(owners, order, torch.searchsorted(ranked, firsts))

    def reduce(self, values: Tensor, reduction: str, dtype: torch.dtype) -> Tensor:
        """The "sum" or "max" of each group's rows of a matrix, computed and returned in `dtype`."""
        if len(self.order) == 0 or values.shape[1] == 0:
            zeros = values.new_zeros(len(self.offsets) - 1, values.shape[1], dtype=dtype)
            return zeros + values[:0].sum(0)  # keeps the result in the autograd graph
        # On a matrix, segment_reduce adds each group's rows in order on the CPU and the GPU alike.
        members = values.index_select(0, self.order).to(dtype)
        return torch.segment_reduce(members, reduction, offsets=self.offsets, unsafe=True)

    def sum(self, values: Tensor) -> Tensor:
        wide = torch.promote_types(values.dtype, torch.float32)
        return self.reduce(values, "sum", wide).to(values.dtype)

    def spread(self, values: Tensor, fill: float) -> Tensor:
        """Each row's copy of its group's value; `fill` for rows that have no group."""
        spread: Tensor = _Spread.apply(values, self, fill)
        return spread


class _Spread(torch.autograd.Function):
    """Indexing whose backward pass sums in a fixed order, which PyTorch's own does not promise."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, segments: Segments, fill: float) -> Tensor:
        ctx.segments, ctx.shape = segments, values.shape
        last = values.new_full((1, *values.shape[1:]), fill)
        return torch.cat([values, last])[segments.owners]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        summed = ctx.segments.sum(grad.unsqueeze(-1).flatten(1))
        return summed.reshape(ctx.shape), None, None
