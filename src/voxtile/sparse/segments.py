"""Repeatable reductions over groups of rows."""

from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from voxtile.dtypes import FLOATS, widened
from voxtile.runtime import device
from voxtile.runtime.cpu import suits_cpu_kernels
from voxtile.runtime.operator import is_plain, is_watched, quick_apply

Reduction = Literal["sum", "mean", "max"]


def _kernels() -> ModuleType:
    return device.kernels("sparse.segment_kernel")


def _on_chip(values: Tensor) -> bool:
    has_chip = device.kernel_chip(values.device) is not None
    return has_chip and values.dtype in FLOATS and values.numel() > 0


class Segments(NamedTuple):
    """Rows grouped by owner: group g is `order[offsets[g]:offsets[g + 1]]`, in ascending order."""

    owners: Tensor  # each row's group, or -1
    order: Tensor
    offsets: Tensor

    @staticmethod
    def of(owners: Tensor, groups: int, is_sorted: bool = False) -> "Segments":
        with torch.inference_mode(False):  # the result is cached, and autograd may need it later
            if is_sorted and device.kernel_chip(owners.device) is not None:
                return Segments(*_kernels().sorted_segments(owners, groups))
            owners = owners.clone()
            if is_sorted:
                ranked, order = owners, torch.arange(len(owners), device=owners.device)
            else:
                ranked, order = torch.sort(owners, stable=True)
            firsts = torch.arange(groups + 1, device=owners.device, dtype=owners.dtype)
            return Segments(owners, order, torch.searchsorted(ranked, firsts))

    def reduce(
        self, values: Tensor, reduction: Reduction, wide: torch.dtype | None = None, parts: int = 1
    ) -> Tensor:
        """Each group's rows of a matrix, reduced in `wide`. An empty group gives zeros.

        Rows are added in order, which gives the same bits on every device. Long groups are
        quicker in several `parts`.
        """
        wide = wide or widened(values.dtype)
        if values.requires_grad and torch.is_grad_enabled():
            reduced: Tensor = _reduce_tracked(values, self, reduction, wide, parts)
            return reduced
        if parts == 1:
            return reduce_rows(values, self.order, self.offsets, reduction, wide, values.dtype)
        inner: Reduction = "max" if reduction == "max" else "sum"
        partial = reduce_rows(values, self.order, self.offsets, inner, wide, wide, parts=parts)
        if _on_chip(partial):
            joined: Tensor = _kernels().joined(partial, self.offsets, reduction, values.dtype)
            return joined
        partial = partial.view(self.offsets.shape[0] - 1, parts, values.shape[1])
        total = partial.amax(1) if reduction == "max" else partial.sum(1)
        if reduction == "mean":
            total /= self.offsets.diff().clamp_(min=1)[:, None]
        return total.to(values.dtype)

    def spread(self, values: Tensor, fill: float) -> Tensor:
        """Each row's copy of its group's value; `fill` for rows that have no group."""
        spread: Tensor = _Spread.apply(values, self, fill)
        return spread


def reduce_rows(
    values: Tensor,
    order: Tensor,
    offsets: Tensor,
    reduction: Reduction,
    wide: torch.dtype,
    dtype: torch.dtype,
    *,
    weights: Tensor | None = None,
    parts: int = 1,
) -> Tensor:
    """[groups * parts, C]. `weights`, if any, go with the elements of `order`, and scale a sum.

    A part without rows repeats its group's maximum or is zero, so it changes no total.
    """
    out = values.new_empty((offsets.shape[0] - 1) * parts, values.shape[1], dtype=dtype)
    if order.numel() == 0 or out.numel() == 0:
        return out.zero_()
    on_chip, is_narrow = _on_chip(values), values.dtype in FLOATS and dtype != torch.float64
    if on_chip or (is_narrow and suits_cpu_kernels(values, order, weights)):
        kernel = _kernels() if on_chip else device.kernels("sparse.cpu_segments")
        kernel.launch(values.contiguous(), order, offsets, weights, out, reduction, wide, parts)
        return out
    counts = offsets.diff()[:, None]
    if reduction == "max":
        members = values.index_select(0, order).to(wide)
        largest = torch.segment_reduce(members, "max", offsets=offsets, unsafe=True)
        return out.copy_(largest.where(counts > 0, 0).repeat_interleave(parts, 0))
    cuts = offsets[:-1, None] + counts * torch.arange(parts, device=out.device) // parts
    cuts = torch.cat([cuts.flatten(), offsets[-1:]]) - offsets[0]
    taken = slice(int(offsets[0]), int(offsets[-1]))
    scales = None if weights is None else weights[taken].to(wide)
    sums = F.embedding_bag(
        order[taken],
        values.to(wide),
        cuts,
        mode="sum",
        per_sample_weights=scales,
        include_last_offset=True,
    )
    return out.copy_(sums / counts.clamp(min=1) if reduction == "mean" else sums)


def rows_or_fill(values: Tensor, rows: Tensor, fill: float) -> Tensor:
    """`values[rows]`, where row -1 holds `fill`."""
    return torch.cat([values, values.new_full((1, *values.shape[1:]), fill)])[rows]


def ties(values: Tensor, largest: Tensor) -> Tensor:
    """Where a value is the maximum. NaN wins every maximum, so it ties with itself."""
    return (values == largest) | (values.isnan() & largest.isnan())


class _Reduce(torch.autograd.Function):
    """Rows that tie for a maximum share its gradient evenly."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, segments: Segments, reduction: Reduction, *how: Any
    ) -> Tensor:
        out = segments.reduce(values, reduction, *how)
        ctx.segments, ctx.reduction, ctx.how = segments, reduction, how
        if reduction == "max":
            ctx.save_for_backward(values, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        segments, wide = ctx.segments, widened(grad.dtype)
        if _on_chip(grad) and is_plain(grad) and not (torch.is_grad_enabled() or is_watched()):
            how = segments, ctx.reduction, ctx.how[-1], ctx.saved_tensors
            return _kernels().gradient(grad, *how), *[None] * 4
        if ctx.reduction == "max":
            values, out = ctx.saved_tensors
            tied = ties(values, segments.spread(out, 0))
            shares = grad / segments.reduce(tied.to(wide), "sum", *ctx.how).clamp(min=1)
            return segments.spread(shares.to(grad.dtype), 0).where(tied, 0), *[None] * 4
        if ctx.reduction == "mean":
            grad = (grad / segments.offsets.diff().clamp(min=1)[:, None].to(wide)).to(grad.dtype)
        return segments.spread(grad, 0), *[None] * 4


_reduce_tracked = quick_apply(_Reduce)


class _Spread(torch.autograd.Function):
    """Indexing whose backward pass sums in a fixed order, which PyTorch's own does not promise."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, segments: Segments, fill: float) -> Tensor:
        ctx.segments, ctx.shape = segments, values.shape
        return rows_or_fill(values, segments.owners, fill)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        summed = ctx.segments.reduce(grad.unsqueeze(-1).flatten(1), "sum")
        return summed.reshape(ctx.shape), None, None
